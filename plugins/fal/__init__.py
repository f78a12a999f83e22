"""FAL, the staged learner."""

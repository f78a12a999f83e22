"""Simulated devices and fleets in front of the engine's own learner, for replay and checks."""

"""Standard bandit policies, for comparison."""

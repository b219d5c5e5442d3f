"""The gridworld environment."""

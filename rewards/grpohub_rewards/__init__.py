"""Rewards that any environment can use."""

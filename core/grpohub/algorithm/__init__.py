"""Advantages, losses and diagnostics, as pure functions."""

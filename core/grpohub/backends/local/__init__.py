"""Sampling and training with weights on this machine."""

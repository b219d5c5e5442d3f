"""Samplers and training backends, with one folder for each backend."""

"""Sampling and training on a server for the Tinker API."""

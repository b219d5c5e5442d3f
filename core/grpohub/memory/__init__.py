"""Estimating the memory of a run from its settings and its model's config."""

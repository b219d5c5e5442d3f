"""Estimating the memory of a run from its settings and its model's config.

`estimate.py` adds up the parts. The weights and activations come from the trainer's own code,
which `planned_model.py` runs on a model without weights.
"""

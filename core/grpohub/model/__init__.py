"""Loading a model, its adapters, the prefix tree and the kernels."""

"""Attention along a prefix tree and over the KV cache, for prefill, decoding and training."""

"""Sampling from stock `vllm serve`, over HTTP."""

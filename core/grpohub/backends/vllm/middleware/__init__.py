"""This folder goes on vLLM's PYTHONPATH, so it holds nothing but the module that vLLM loads."""

"""Checks that an environment is correct, resists reward hacking, and gives a learning signal."""

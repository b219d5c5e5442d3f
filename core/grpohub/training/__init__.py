"""The training loop and evaluation, which join the stages."""

"""The training loop and its two methods, GRPO and SFT."""

"""Finding environments, rewards and other parts by name."""

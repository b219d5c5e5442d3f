"""The long-context environment."""

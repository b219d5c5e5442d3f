"""The reverse-text environment."""

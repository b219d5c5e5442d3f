"""The sec-search environment."""

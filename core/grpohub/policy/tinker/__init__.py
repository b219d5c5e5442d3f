"""A model whose weights are on a server for the Tinker API."""

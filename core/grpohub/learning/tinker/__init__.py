"""The training backend on a server for the Tinker API."""

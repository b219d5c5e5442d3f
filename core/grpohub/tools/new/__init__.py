"""`grpohub new`: a plugin package to start from."""

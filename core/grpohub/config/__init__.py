"""The settings tree, and how defaults, a file and flags resolve into it."""

"""Folders of Harbor tasks as grpohub environments, under the names `harbor:PATH`."""

"""The games of TextArena as grpohub environments, under the names `textarena:ID`."""

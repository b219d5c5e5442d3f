"""Running OpenEnv servers as grpohub environments, under the names `openenv:URL`."""

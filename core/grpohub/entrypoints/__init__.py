"""`gh.train` and the other Python entry points, and starting or resuming a run."""

"""Finding a run to resume, and checking what has changed since it stopped."""

"""Running code that is not trusted to end or to behave: sandbox, workers and time limits."""

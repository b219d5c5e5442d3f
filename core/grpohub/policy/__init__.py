"""A model: loading it, running it, and its versions of weights."""

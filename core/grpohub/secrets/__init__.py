"""Finding secrets, and keeping them out of all that is written."""

"""`grpohub why`: which behaviours changed in a run, and which rewards paid for them."""

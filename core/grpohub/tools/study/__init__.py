"""`grpohub study`: runs each arm with each seed, and compares the results."""

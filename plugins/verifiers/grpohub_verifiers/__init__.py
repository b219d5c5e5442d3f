"""`verifiers:ID`: an installed verifiers environment, with its own rewards."""

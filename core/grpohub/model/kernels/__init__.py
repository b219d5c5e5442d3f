"""The fast paths of a CUDA device, and the probes that each must pass before it is used."""

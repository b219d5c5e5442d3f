"""The benchmarks that run.py runs. Each has a function `main`, whose parameters are its options."""

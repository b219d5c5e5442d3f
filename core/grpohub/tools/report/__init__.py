"""One HTML file about some runs."""

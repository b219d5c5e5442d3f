"""What plugin authors see. Nothing here imports torch."""

"""Chat to tokens and back, playing episodes, scoring them, and choosing tasks."""

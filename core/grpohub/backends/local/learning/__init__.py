"""From episodes and advantages to a gradient and an update."""

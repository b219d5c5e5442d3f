"""From the resolved settings of a run to its running loop."""

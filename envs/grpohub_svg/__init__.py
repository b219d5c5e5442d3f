"""Drawing described scenes in SVG."""

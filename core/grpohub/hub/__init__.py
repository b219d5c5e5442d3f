"""Hook specs, discovery, and look-up of parts by name."""

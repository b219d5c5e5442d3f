"""The bundled trackers. `docs/plugins.md` says what a tracker is."""

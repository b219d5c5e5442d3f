"""The bundled trackers. `docs/reports.md` says what a tracker is."""

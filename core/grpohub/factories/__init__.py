"""From the settings to the parts of a run: environments, models, samplers and backends."""

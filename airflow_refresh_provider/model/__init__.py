"""What definitions say, as frozen values: pipelines, sources and triggers."""

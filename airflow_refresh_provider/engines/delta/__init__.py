"""Delta Lake tables: their log, a probe, a reader, and the store that commits a target."""

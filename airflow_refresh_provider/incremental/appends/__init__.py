"""Which queries can be computed from new rows alone, and how they are rewritten for that."""

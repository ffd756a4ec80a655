"""Timetables. Serialized DAGs name these classes, so they keep their modules."""

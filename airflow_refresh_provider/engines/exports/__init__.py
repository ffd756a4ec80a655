"""How a system's tables reach the lakehouse, as those of a foreign catalog."""

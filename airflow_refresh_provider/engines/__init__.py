"""The systems that hold data: how to probe each, and how to refresh a target in it."""

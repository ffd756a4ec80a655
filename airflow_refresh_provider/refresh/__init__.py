"""From a checkpoint and versions to a plan, and from the plan to an outcome."""

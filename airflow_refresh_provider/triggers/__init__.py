"""What runs in the triggerer. Stored triggers name these classes, so they keep their modules."""

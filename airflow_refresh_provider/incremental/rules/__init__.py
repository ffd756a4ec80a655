"""The kinds of stage, each with its rule for turning the changes of its inputs into its own."""

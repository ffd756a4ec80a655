"""Published views: the lakehouse computes them, and their tables are in PostgreSQL.

PostgreSQL's commit is the only one. It holds the rows and the checkpoint, which names the files that the lakehouse
keeps for the view. Those are written first and never changed, so they count together with the rows, or not at all.
"""

"""Delta Lake tables, as a source (``probe`` and ``reader``) and as the lakehouse's store (``writer`` and ``keeper``).

Nothing here touches a row. What does is asked of a compute, through the protocols in ``computing``.
"""

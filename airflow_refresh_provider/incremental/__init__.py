"""Computing a query's result from the changes of its sources.

A view's query is cut into stages (``planning``), each of which turns the changes of its inputs into its own (``rules``).
``appends`` is for rows that are only ever added: streaming tables, and systems that can't tell what was deleted.
"""

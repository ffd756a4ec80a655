"""Cutting a query into stages.

``names`` gives each item of a FROM an alias of its own and each column its place, so that the rest never deals with
the user's names. ``steps`` then takes each SELECT apart from the outside in: LIMIT, DISTINCT, groups, windows, joins.
"""

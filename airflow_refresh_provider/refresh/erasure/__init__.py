"""``erase``: its condition, the erasure from one streaming table, and the series of steps over a whole project."""

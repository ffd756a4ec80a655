"""The ways of refreshing. Each stages a result and returns the ``Work``, or the ``Obstacle`` that is in its way."""

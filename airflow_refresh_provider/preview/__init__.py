"""``plan``, ``explain`` and ``check --connect``. They show what ``refresh.decide`` says, and write nothing."""

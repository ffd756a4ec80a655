"""One refresh: ``survey`` looks, ``decide`` says what to do and why, and ``run`` has ``flows`` carry that out."""

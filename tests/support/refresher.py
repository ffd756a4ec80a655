"""Refreshes one definition over and over, until it is killed. Usage: ``refresher.py PICKLED_ARGUMENTS``."""

import pickle
import sys
from contextlib import suppress
from pathlib import Path

from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import Conflict
from airflow_refresh_provider.refresh.run import refresh

if __name__ == "__main__":
    pipeline, environment = pickle.loads(Path(sys.argv[1]).read_bytes())
    engine = open_engine(environment)
    print("ready", flush=True)
    while True:
        with suppress(Conflict):
            refresh(pipeline, engine)

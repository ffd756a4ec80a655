import sys
from importlib.metadata import version
from pathlib import Path

AIRFLOW = tuple(map(int, version("apache-airflow").split(".")[:2]))
SCRIPT = [str(Path(sys.executable).with_name("airflow-refresh"))]
REFRESH_COMMAND = SCRIPT if AIRFLOW < (3, 2) else [sys.executable, "-m", "airflow", "refresh"]

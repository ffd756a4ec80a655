"""Benchmarks. ``python -m benchmarks [SUITE...]`` measures, and rewrites ``results.json`` and the performance page."""

import os
import tempfile

# Before anything imports Airflow, so that no benchmark touches a real installation.
_home = tempfile.TemporaryDirectory(prefix="airflow-refresh-bench-")
for name in [name for name in os.environ if name.startswith("AIRFLOW_")]:
    del os.environ[name]
os.environ.update(AIRFLOW_HOME=_home.name, AIRFLOW__CORE__LOAD_EXAMPLES="False")

"""The names that third parties' probes import from here. They are defined in ``watching.readings``."""

from __future__ import annotations

from airflow_refresh_provider.watching.readings import Arrival as Arrival
from airflow_refresh_provider.watching.readings import Fault as Fault
from airflow_refresh_provider.watching.readings import Reading as Reading
from airflow_refresh_provider.watching.readings import Version as Version

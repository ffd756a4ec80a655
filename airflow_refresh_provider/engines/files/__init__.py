"""Files in a folder or an object store."""

from airflow_refresh_provider.engines.base import System
from airflow_refresh_provider.engines.files.probe import FileProbe

SYSTEM = System(FileProbe)

"""The names that third parties' systems import from here. They are defined in ``model``."""

from __future__ import annotations

from airflow_refresh_provider.model.pipeline import Column as Column
from airflow_refresh_provider.model.pipeline import Expectation as Expectation
from airflow_refresh_provider.model.pipeline import Options as Options
from airflow_refresh_provider.model.pipeline import Pipeline as Pipeline
from airflow_refresh_provider.model.pipeline import Query as Query
from airflow_refresh_provider.model.pipeline import Reference as Reference
from airflow_refresh_provider.model.source import FileOptions as FileOptions
from airflow_refresh_provider.model.source import Source as Source
from airflow_refresh_provider.stored import digest as digest

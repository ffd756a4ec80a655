"""Pipelines, ``schedule_on`` and Databricks jobs as DAGs."""

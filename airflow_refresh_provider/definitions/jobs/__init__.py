"""Databricks job settings, from Jobs API JSON or bundle YAML."""

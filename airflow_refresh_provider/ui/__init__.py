"""The page in Airflow's UI."""

PREFIX = "/refresh"

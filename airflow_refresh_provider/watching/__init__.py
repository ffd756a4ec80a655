"""When to ask for a run. Nothing here reads a clock or calls Airflow: both are arguments."""

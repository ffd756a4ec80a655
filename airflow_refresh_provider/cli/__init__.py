"""``airflow refresh``."""

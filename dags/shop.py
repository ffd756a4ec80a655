from airflow_refresh_provider import load_dags

load_dags("sql", is_paused_upon_creation=False)

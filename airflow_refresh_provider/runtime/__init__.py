"""What Airflow gives a task or a watcher: connections, stored state, polling, and what changed."""

"""A throwaway Airflow, and the story that ``airflow refresh demo`` tells on it."""

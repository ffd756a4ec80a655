"""Running the lakehouse's queries on Spark. The worker reads the logs and commits, and Spark reads and writes the files."""

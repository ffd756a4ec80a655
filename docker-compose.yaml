# Airflow with the Celery executor, this provider and the demo's shop. For trying things out, on loopback only.
#   docker compose up
#   docker compose exec scheduler python -m airflow_refresh_provider.demo.orders /opt/airflow/lakehouse/shop/raw/orders
name: airflow-refresh

x-airflow: &airflow
  image: airflow-refresh-demo
  build:
    context: .
    dockerfile_inline: |
      FROM apache/airflow:3.3.2
      COPY --chown=airflow pyproject.toml README.md LICENSE /tmp/provider/
      COPY --chown=airflow airflow_refresh_provider /tmp/provider/airflow_refresh_provider
      COPY --chown=airflow dags /tmp/provider/dags
      COPY --chown=airflow dags /opt/airflow/dags
      RUN pip install --no-cache-dir apache-airflow==3.3.2 "/tmp/provider[lakehouse,postgres]" && mkdir /opt/airflow/lakehouse
  environment:
    AIRFLOW__CORE__EXECUTOR: CeleryExecutor
    AIRFLOW__CORE__LOAD_EXAMPLES: "False"
    AIRFLOW__CELERY__WORKER_CONCURRENCY: "1"
    AIRFLOW__CELERY__BROKER_URL: redis://redis:6379/0
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:airflow@postgres/airflow
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
    AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_SECRET:?Set AIRFLOW_SECRET to a long random string}
    AIRFLOW__API__SECRET_KEY: ${AIRFLOW_SECRET}
    AIRFLOW__CORE__FERNET_KEY: ""
  volumes:
    - lakehouse:/opt/airflow/lakehouse
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_started }

services:
  postgres:
    image: postgres:16
    environment: { POSTGRES_USER: airflow, POSTGRES_PASSWORD: airflow }
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, airflow], interval: 2s, retries: 30 }
  redis:
    image: redis:7.2
  migrate:
    <<: *airflow
    command:
      - bash
      - -c
      - airflow db migrate && python -m airflow_refresh_provider.demo.orders /opt/airflow/lakehouse/shop/raw/orders
    depends_on:
      postgres: { condition: service_healthy }
  api-server:
    <<: *airflow
    command: api-server
    ports: ["127.0.0.1:8080:8080"]
  scheduler: { <<: *airflow, command: scheduler }
  dag-processor: { <<: *airflow, command: dag-processor }
  triggerer: { <<: *airflow, command: triggerer }
  worker: { <<: *airflow, command: celery worker, deploy: { replicas: 2 } }

volumes:
  lakehouse:

"""What ``advise`` finds in tasks."""

import pytest

from airflow_refresh_provider.status.task_code import dbt_options, functions_of, sql_in_hooks, sql_of_operator

CODE = """
QUERY = "SELECT * FROM sales.orders"

def export(table):
    source = PostgresHook(postgres_conn_id="ops")
    rows = source.get_records(QUERY)
    SnowflakeHook("dw").run(sql=f"INSERT INTO {table} SELECT 1")
    subprocess.run("SELECT no")
    sql = "SELECT * FROM a"
    source.run(sql)
    sql = "SELECT * FROM b"
    source.run(sql)

def by_cursor():
    hooks.MySqlHook(mysql_conn_id="shop").get_conn().cursor().execute("SELECT 1 FROM t")

def of_another_dag():
    PostgresHook("ops").run("SELECT * FROM other")
"""


def test_sql_that_is_given_to_a_hook():
    tasks = [{"python_callable_name": "dags.export"}, {"python_callable_name": "by_cursor"}]
    assert [found for function in functions_of(tasks, CODE) for found in sql_in_hooks(function, CODE)] == [
        ("ops", "SELECT * FROM sales.orders"),
        ("dw", "INSERT INTO {{ value }} SELECT 1"),
        ("ops", "SELECT * FROM a"),
        ("ops", "SELECT * FROM b"),
        ("shop", "SELECT 1 FROM t"),
    ]


def test_sql_in_a_bigquery_job():
    task = {"gcp_conn_id": "gcp", "configuration": {"query": {"query": "SELECT 1"}}}
    assert list(sql_of_operator(task)) == [("gcp", "SELECT 1")]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (
            {"bash_command": "cd /opt/shop && dbt deps && dbt build -s 'tag:a b' --target prod"},
            {"project": "/opt/shop", "select": "tag:a b"},
        ),
        ({"bash_command": "/venv/bin/dbt --quiet run --project-dir {{ var.value.x }}"}, {}),
        ({"cmds": ["dbt"], "arguments": ["run", "--project-dir=/shop"]}, {"project": "/shop"}),
        ({"bash_command": "dbt run -s a && dbt run \\\n  --select b"}, {"select": "a b"}),
        ({"bash_command": "dbt run -s a && dbt build"}, {}),
        ({"task_type": "DbtCloudRunJobOperator"}, {}),
        ({"bash_command": "dbt run-operation tidy; dbt test"}, None),
        ({"bash_command": "echo run"}, None),
    ],
)
def test_tasks_that_run_dbt(task, options):
    assert dbt_options(task) == options

from textwrap import dedent


def parse(folder, loader, **files):
    """A DAG file, as Airflow's own DAG processor imports and validates it."""
    from airflow.models.dagbag import DagBag

    for name, text in files.items():
        (folder / "sql").mkdir(exist_ok=True)
        (folder / "sql" / f"{name}.sql").write_text(text)
    (folder / "dag.py").write_text(
        f"from airflow.sdk import DAG\nfrom airflow_refresh_provider import *\n{dedent(loader)}"
    )
    return DagBag(folder / "dag.py")


def dags_of(folder, loader, **files):
    bag = parse(folder, loader, **files)
    assert bag.import_errors == {}
    return bag.dags


def import_error(folder, loader, **files):
    [error] = parse(folder, loader, **files).import_errors.values()
    return error


def serialized(dag):
    from airflow.serialization.serialized_objects import LazyDeserializedDAG

    return LazyDeserializedDAG.from_dag(dag)

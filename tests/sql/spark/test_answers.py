"""The lakehouse against answers that real Spark gave."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from airflow_refresh_provider.sql.spark import functions
from tests.sql.spark.cases import cases, recorded
from tests.sql.spark.compare import asking, same_rows
from tests.support.definitions import shared_file

CASES, ANSWERS = cases(), recorded()


@pytest.fixture(scope="module")
def ask():
    with asking() as ask:
        yield ask


def fault_in(case, ask):
    sparks = ANSWERS[case.key]
    if "types" not in sparks:
        return "Spark refuses it, so it checks nothing"
    failing = sparks.get("fails", [])
    for sql in [case.sql(only=[n]) for n in failing] if "rows" in sparks else [case.sql()]:
        if "error" not in (ours := ask(sql)):
            return f"Spark fails, and we give {ours['rows']}"
    if "rows" not in sparks:
        return None
    sql = case.sql(only=[n for n in range(len(case.rows)) if n not in failing] if failing else None)
    for ours in (ask(sql), ask(sql, rewritten=True)):
        if "error" in ours or ours["warnings"]:
            return ours.get("error") or ours["warnings"][0]
        if (ours["names"], ours["types"]) != (sparks["names"], sparks["types"]):
            return f"{ours['names']} {ours['types']}, where Spark has {sparks['names']} {sparks['types']}"
        if not same_rows(ours["rows"], sparks["rows"]):
            differing = [
                [row for row in one if not any(same_rows([row], [it]) for it in other)]
                for one, other in [(ours["rows"], sparks["rows"]), (sparks["rows"], ours["rows"])]
            ]
            return "{}, where Spark has {}".format(*differing)
    return None


@pytest.mark.parametrize("family", sorted({case.family for case in CASES}))
def test_names_types_values_and_errors_are_spark_s(family, ask):
    faults = {case.text: fault for case in CASES if case.family == family and (fault := fault_in(case, ask))}
    assert faults == {}


def test_every_translated_function_has_a_case():
    called = {name.lower() for case in CASES for name in re.findall(r"(\w+)\(", case.text)}
    assert functions.names() - called == {"charindex", "getdate", "iff"}  # Databricks' other names for three of them.


def test_the_examples_give_spark_s_answer_or_an_error(ask):
    right, all_ = Counter(), Counter()
    for vector in map(json.loads, shared_file("vectors/spark.jsonl").read_text().splitlines()):
        ours = ask(vector["sql"])
        if "rows" in ours:
            assert vector["rows"] is not None, vector["sql"]
            assert same_rows(ours["rows"], vector["rows"]), vector["sql"]
        right[vector["origin"]] += "rows" in ours or vector["rows"] is None
        all_[vector["origin"]] += 1
    assert right["pipeline"] >= 0.95 * all_["pipeline"]
    assert right["spark-docs"] >= 0.75 * all_["spark-docs"]


def test_the_manual_lists_the_translated_functions():
    table = (Path(__file__).parents[3] / "docs/functions.md").read_text().split("## Functions")[1].split("##")[0]
    assert set(re.findall(r"`(\w+)`", table)) == functions.names() | {"struct", "arrays_zip"}

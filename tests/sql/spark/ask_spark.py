"""Record real Spark's answers to the cases that have none yet. It needs pyspark and Java: run ``make spark-answers``."""

import json
import os
import time

from tests.sql.spark.cases import ANSWERS, cases, plain, recorded


def start():
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", TZ="UTC")
    time.tzset()
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.ansi.enabled": "true",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "1",
        "spark.log.level": "OFF",
    }
    return SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()


def _from_spark(value, type_):
    kind = type_.typeName()
    if value is None or kind not in ("array", "map", "struct", "variant"):
        return value
    if kind == "array":
        return [_from_spark(item, type_.elementType) for item in value]
    if kind == "map":
        return [(_from_spark(key, type_.keyType), _from_spark(item, type_.valueType)) for key, item in value.items()]
    if kind == "struct":
        return {field.name: _from_spark(item, field.dataType) for field, item in zip(type_, value, strict=True)}
    return value.toJson()


def answer(spark, case):
    """Without ``types``, Spark refuses the query. Without ``rows``, it fails to run it."""
    try:
        frame = spark.sql(case.sql())
    except Exception:
        return {}
    types = [field.dataType for field in frame.schema]
    found = {"names": frame.columns, "types": [type_.simpleString() for type_ in types]}

    def rows(sql):
        try:
            collected = spark.sql(sql).collect()
        except Exception:
            return None
        return [plain([_from_spark(*pair) for pair in zip(row, types, strict=True)]) for row in collected]

    if (every := rows(case.sql())) is not None:
        return found | {"rows": every}
    if case.is_query:
        return found
    each = [rows(case.sql(only=[n])) for n in range(len(case.rows))]
    return found | {
        "rows": [row for it in each for row in it or ()],
        "fails": [n for n, it in enumerate(each) if it is None],
    }


def record(ask):
    known = recorded()
    lines = [
        json.dumps([case.key, known[case.key] if case.key in known else ask(case)], ensure_ascii=False)
        for case in cases()
    ]
    ANSWERS.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    session = start()
    record(lambda case: answer(session, case))

"""Variables that are secrets. A parsed definition holds a stand-in for each, and only a refresh gets the value.

A stand-in, such as ``'<secret literal hash_secret 5b1c…>'``, holds a slow hash of the value. So a new value changes the
definition's fingerprint, and whoever reads a serialized DAG or a checkpoint can't try guesses quickly.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Literal

from msgspec.structs import replace

from airflow_refresh_provider.definitions.flows import map_queries
from airflow_refresh_provider.errors import InvalidValue, QueryError, RefreshError
from airflow_refresh_provider.model.pipeline import Flow, Pipeline, Query, Reference
from airflow_refresh_provider.sql.quoting import quote_string

Form = Literal["literal", "text", "part"]
"""How a variable is written: as ``:name``, as ``${name}``, or as ``${name}`` inside a string."""

STAND_IN = re.compile(r"'<secret (literal|text) (\S+) [0-9a-f]{16}>'|<secret (part) (\S+) [0-9a-f]{16}>")
KEYED_FUNCTION = re.compile(r"SHA\d*(_\w+)?|MD5\w*|\w*(HASH|HMAC|CRYPT|FINGERPRINT)\w*|DIGEST|CRC32")
"""A string that is passed to one of these is a secret whatever its name."""
_SECRET_NAME = re.compile(
    r"secret|passw|(^|_)(salt|pepper)(_|\d*$)|(^|_)(pwd?|pass|credentials?)$"
    r"|(hash|mac|crypt|aes|sign|pii|master|anonymi|pseudonym|mask)\w*key$"
)
_PLACE_OR_AMOUNT = re.compile(
    r"_(catalog|database|db|schema|table|column|col|path|folder|dir|bucket|prefix|location|root|volume|scope)$"
    r"|_(ttl|days|hours|minutes|seconds|limit|count|length|size)$|^(max|min|num)_"
)
_SHORTEST_EXCERPT = 6


def is_secret(name: str, value: object, sensitive: Iterable[str]) -> bool:
    """Whether a variable is a secret by its name. ``sensitive`` are the words that make a name so in Airflow."""
    written, name = name.lower(), re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _PLACE_OR_AMOUNT.search(name) or isinstance(value, bool) or re.fullmatch(r"[\d.]{0,3}", str(value)):
        return False
    return bool(_SECRET_NAME.search(name)) or any(word in name or word in written for word in sensitive)


def stand_in(name: str, value: object, form: Form) -> str:
    text = f"<secret {form} {name} {_slow_hash(name, str(value))}>"
    return text if form == "part" else f"'{text}'"


@lru_cache
def _slow_hash(name: str, value: str) -> str:
    return hashlib.scrypt(value.encode(), salt=name.encode(), n=2**14, r=8, p=1, dklen=8).hex()


def literal(value: str | int | float | bool, dialect: str) -> str:
    if isinstance(value, str):
        return quote_string(value, dialect)
    return f"({value})" if value < 0 else str(value)


def secrets_in(pipeline: Pipeline) -> list[str]:
    """Return the names of the variables that the pipeline has stand-ins for."""
    texts = [it if isinstance(it, str) else it.source.location for it in pipeline.query.pieces]
    texts += [rule.condition for rule in pipeline.expectations] + [it.generated or "" for it in pipeline.columns]
    return sorted({found[2] or found[4] for found in STAND_IN.finditer("\n".join(texts))})


def check_secret_columns(pipeline: Pipeline) -> None:
    """Raise if a column of the target may get a secret in its name. Outside PostgreSQL, an expression names its column."""
    for flow in pipeline.all_flows if pipeline.dialect != "postgres" and secrets_in(pipeline) else ():
        if flow.is_own and any(not column.generated for column in pipeline.columns):
            continue
        from sqlglot import exp

        from airflow_refresh_provider.sql.parsing import parse_sql

        for select in parse_sql(flow.query.render(lambda _: "_table"), pipeline.dialect).find_all(exp.Select):
            is_a_later_part = isinstance(select.parent, exp.SetOperation) and select.arg_key == "expression"
            if is_a_later_part or select.find_ancestor(exp.Where, exp.Having, exp.Alias):
                continue
            for column in select.selects:
                if not column.alias and (found := STAND_IN.search(column.sql())):
                    raise InvalidValue(
                        f"A column is computed from the secret '{found[2] or found[4]}' and has no name, so the secret "
                        "would be part of its name. Add AS and a name."
                    )


class Secrets:
    """The values of some pipelines' secrets. Unlike a dictionary, this shows none of them when it is printed."""

    def __init__(self, pipelines: Iterable[Pipeline], variables: Mapping[str, str | int | float | bool]) -> None:
        self._values = {name: variables[name] for pipeline in pipelines for name in secrets_in(pipeline)}

    def spellings(self) -> set[str]:
        """Return each value as it is, and as a string in the query has it."""
        texts = set(map(str, self._values.values()))
        return texts | {quote_string(text, dialect)[1:-1] for text in texts for dialect in ("databricks", "postgres")}

    def bound(self, pipeline: Pipeline) -> Pipeline:
        """Return the pipeline with the values in the SQL that runs. What is only shown keeps its stand-ins."""
        if not secrets_in(pipeline):
            return pipeline

        def value_for(found: re.Match[str]) -> str:
            value = self._values[found[2] or found[4]]
            return literal(value, pipeline.dialect) if found[1] == "literal" else str(value)

        filled = partial(STAND_IN.sub, value_for)

        def bound(piece: str | Reference) -> str | Reference:
            if isinstance(piece, str):
                return filled(piece)
            return replace(piece, source=replace(piece.source, location=filled(piece.source.location)))

        def with_values(query: Query, _: Flow) -> Query:
            found = STAND_IN.finditer("\n".join(piece for piece in query.pieces if isinstance(piece, str)))
            secrets = {str(self._values[it[2] or it[4]]).strip("'"): it[0].strip("'") for it in found}
            return replace(query, pieces=tuple(map(bound, query.pieces)), secrets=tuple(secrets.items()))

        def with_its_condition(flow: Flow) -> Flow:
            return replace(flow, where=flow.where and replace(flow.where, condition=filled(flow.where.condition)))

        pipeline = replace(pipeline, flows=tuple(map(with_its_condition, pipeline.flows)))
        return replace(
            map_queries(pipeline, with_values),
            columns=tuple(replace(it, generated=it.generated and filled(it.generated)) for it in pipeline.columns),
            expectations=tuple(replace(it, condition=filled(it.condition)) for it in pipeline.expectations),
        )

    def hidden_in(self, text: str) -> str:
        """Return the text without the values or any excerpt of them, since engines cut the SQL that they quote."""
        hidden: set[int] = set()
        for value in self.spellings():
            size = min(len(value), _SHORTEST_EXCERPT)
            excerpts = {value[start : start + size] for start in range(len(value) - size + 1)}
            starts = (start for start in range(len(text)) if text[start : start + size] in excerpts)
            hidden.update(start + step for start in starts for step in range(size))
        if not hidden:
            return text
        return "".join(it if at not in hidden else "***" * (at - 1 not in hidden) for at, it in enumerate(text))

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """Take the values out of an error, and cut it off from its causes, which a traceback would show."""
        try:
            yield
        except Exception as error:
            if not self._values:
                raise
            if not isinstance(error, RefreshError):
                raise QueryError(self.hidden_in(f"{type(error).__name__}: {error}")) from None
            error.args = (self.hidden_in(str(error)),)
            raise error from None

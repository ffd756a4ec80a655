"""What a stage's rows and columns mean in terms of the sources, so that two queries can be held against each other.

    SELECT day, sum(total) FROM STREAM orders WHERE paid GROUP BY day
    SELECT sum(o.total) / count(*) AS mean, o.day FROM STREAM shop.orders AS o WHERE o.paid GROUP BY 2

Both add up the same rows, and have the same key and the same sum. Aliases, the places of columns and the names of streams
don't count. Equal hashes mean equal values, and different ones prove nothing: a translation may have spelt them otherwise.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from sqlglot import exp

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.incremental.rules.partials import Partials
from airflow_refresh_provider.incremental.rules.stage import SelectStage, Stage, fill, stand_in
from airflow_refresh_provider.incremental.rules.table import Table
from airflow_refresh_provider.incremental.rules.union_all import UnionAll
from airflow_refresh_provider.incremental.workbench import Workbench
from airflow_refresh_provider.sql.parsing import parse_to_rewrite, written_back
from airflow_refresh_provider.stored import digest

_ALIAS = re.compile(r"\b_i\d+\b")
_GENERATOR = re.compile(r"\b(unnest|(pos)?explode\w*|inline\w*)\(", re.IGNORECASE)


class Meaning(NamedTuple):
    expression: str
    """A hash of how a value is computed."""
    reads: frozenset[str] = frozenset()
    """The names of the sources' columns in it, in lower case."""
    constants: frozenset[str] = frozenset()
    is_copy: bool = False
    """Whether it is a source's column as it stands."""


class Meanings:
    """``secrets`` is ``Query.secrets``. The hashes are quick and are stored, so no secret's value may go into one."""

    def __init__(self, bench: Workbench, secrets: Sequence[tuple[str, str]] = ()) -> None:
        self._bench, self._secrets = bench, secrets
        self.of_rows, self.of_column = cache(self._of_rows), cache(self._of_column)

    def _of_rows(self, stage: Stage) -> str:
        """Return a hash of which rows a stage has, whatever their columns are."""
        inputs = [self.of_rows(it) for it in stage.inputs.values()]
        if isinstance(stage, Table):
            return _name_of(stage)
        if isinstance(stage, UnionAll):
            return digest("union", inputs)
        if isinstance(stage, Partials):
            return digest("groups", inputs, [self.of_column(stage, it).expression for it in stage.groups])
        if not isinstance(stage, SelectStage):
            return stage.name
        generators = [self.of_column(stage, it).expression for it in self._generators(stage)]
        clauses = {name for name, value in stage.clauses.args.items() if value} - {"expressions", "from_"}
        if (
            len(inputs) == 1
            and not clauses
            and not generators
            and isinstance(stage.clauses.args["from_"].this, exp.Table)
        ):
            return inputs[0]
        return digest(self._of_tree(stage, stage.clauses).expression, inputs, generators)

    def _of_column(self, stage: Stage, column: str) -> Meaning:
        if isinstance(stage, Table):
            if (name := stage.column_names.get(column)) is None:
                return Meaning("1")
            return Meaning(digest(_name_of(stage), name), frozenset([name.lower()]), is_copy=True)
        if isinstance(stage, UnionAll):
            return _together("union", [self.of_column(it, column) for it in stage.inputs.values()], copies=True)
        if isinstance(stage, Partials):
            tree = parse_to_rewrite(stage.groups.get(column) or stage.parts[column].sql, self._bench.dialect)
            if isinstance(tree, exp.Count) and type(tree.this) is exp.Cast:  # A cast makes no NULL.
                tree.set("this", tree.this.this)
            return self._of_tree(stage, tree)
        if isinstance(stage, SelectStage):
            return self._of_tree(stage, stage.outputs[column])
        return Meaning(digest(stage.name, column))

    def _of_tree(self, stage: Stage, tree: exp.Expr) -> Meaning:
        """Return the meaning of an expression, or of clauses, over a stage's inputs."""
        tree, inputs = exp.Paren(this=tree.copy()), stage.inputs
        is_bare = isinstance(tree.unnest(), exp.Column) and tree.unnest().text("table") in inputs
        columns = [it for it in tree.find_all(exp.Column) if it.table in inputs]
        parts = [self.of_column(inputs[it.table], it.name) for it in columns]
        if is_bare and len(inputs) == 1:
            return parts[0]
        for column in columns:
            column.set("this", exp.Identifier(this="_"))
        for literal, (value, in_its_place) in product(tree.find_all(exp.Literal), self._secrets):
            literal.set("this", literal.name.replace(value, in_its_place))
        # Aliases are numbered across the whole query, and a stage's own clauses have them in an order that lasts.
        text = written_back(tree, self._bench.dialect)
        clauses = written_back(stage.clauses, self._bench.dialect) if isinstance(stage, SelectStage) else ""
        aliases = list(dict.fromkeys(_ALIAS.findall(f"{clauses} {text}")))
        meaning = _together(_ALIAS.sub(lambda it: f"_{aliases.index(it[0])}", text), parts, copies=is_bare)
        constants = {it.name for it in tree.find_all(exp.Literal) if not it.find_ancestor(exp.DataType)}
        return meaning._replace(constants=meaning.constants | constants)

    def _generators(self, stage: SelectStage) -> Iterator[str]:
        """Yield the outputs that give several rows. Those that aren't known by name, the engine refuses inside a CASE."""
        stand_ins = {alias: stand_in(it.all_types) for alias, it in stage.inputs.items()}
        for column, output in stage.outputs.items():
            if _GENERATOR.search(text := stage.text_of(output)):
                yield column
            elif output.find(exp.Anonymous):
                try:
                    self._bench.describe(
                        stage.sql_over(stand_ins, f"CASE WHEN TRUE THEN {fill(text, stand_ins)} END AS _probe")
                    )
                except QueryError:
                    yield column


def _name_of(table: Table) -> str:
    """A stream's position, and not its name, tells whether it is the one that was read before."""
    return "(stream)" if table.is_stream else table.source.portable_key


def _together(text: str, parts: list[Meaning], *, copies: bool) -> Meaning:
    reads = frozenset[str]().union(*(it.reads for it in parts))
    return Meaning(
        digest(text, [it.expression for it in parts]),
        reads,
        frozenset[str]().union(*(it.constants for it in parts)),
        is_copy=copies and len(reads) == 1 and all(it.is_copy for it in parts),
    )

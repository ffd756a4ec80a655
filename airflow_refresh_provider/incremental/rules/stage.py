"""What all stages share. A stage is one step of a query, whose columns are named ``c0``, ``c1`` and so on."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from sqlglot import exp

from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.incremental.changes import Changes
from airflow_refresh_provider.incremental.workbench import States, Types, Workbench, typed
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.parsing import written_back
from airflow_refresh_provider.stored import digest

# No SQL has a NUL in it, so the user's text can't pass for a slot.
_SLOT = re.compile("\0(\\w+)\0")
_ALWAYS_KEPT = (exp.Func, exp.Query, exp.Window)


class NotMaintainable(RefreshError):
    """A view can't be computed from changes. The message names the construct that is in the way."""


def slot(name: str) -> exp.Var:
    """Return a placeholder for a tree, which ``fill`` replaces once the tree is text."""
    return exp.Var(this=f"\0{name}\0")


def fill(template: str, values: Mapping[str, str]) -> str:
    return _SLOT.sub(lambda found: values[found[1]], template)


def stand_in(types: Types) -> str:
    """Return a FROM item for one row of NULLs. Describing a query over that is far quicker than over real tables."""
    nulls = (f"{typed('NULL', type_)} AS {it}" for it, type_ in types.items())
    return f"(SELECT {', '.join(nulls)})"


def columns_in(nodes: Iterable[exp.Expr], alias: str) -> set[str]:
    return {column.name for node in nodes for column in node.find_all(exp.Column) if column.table == alias}


class StageContext:
    """What a stage can ask for during a refresh: the engine, and the rows and changes of the stages below it."""

    def __init__(self, bench: Workbench, states: States) -> None:
        self.bench, self.states = bench, states
        self.rows_by_sign: Callable[[Source], Iterable[tuple[int, str]]] = lambda source: ()
        self._changes: dict[Stage, Changes | None] = {}

    def rows(self, stage: Stage) -> str:
        """Return what to write in FROM for a stage's rows. They are the new rows once its changes are known."""
        if stage.is_stored:
            return self.states.read(stage.name, stage.types)
        return f"({stage.sql_over(self.inputs_of(stage))})"

    def inputs_of(self, stage: Stage) -> dict[str, str]:
        return {alias: self.rows(source) for alias, source in stage.inputs.items()}

    def changes(self, stage: Stage) -> Changes | None:
        return self._changes.get(stage)


class Stage(ABC):
    is_stored = False
    """Whether its rows are kept as state. Others are computed from their inputs whenever they are read."""
    title: str
    """What the stage does, for ``explain``. Empty if it only computes columns."""
    keys: Sequence[str] = ()
    """The columns by which stored rows are looked up."""
    is_ordered = False
    """Whether the user has sorted its rows, which a stage doesn't preserve."""
    secrets: Sequence[tuple[str, str]] = ()
    """The texts that its name must not be made from, each with what stands in for it."""

    def __init__(self, inputs: Mapping[str, Stage], types: Types) -> None:
        self.inputs = inputs
        """The stages that it reads, by alias."""
        self.all_types = types
        self._required: set[str] = set()
        self._is_required = False

    @property
    def types(self) -> Types:
        """The types of the columns that a later stage reads. Changes to any other columns cancel out."""
        wanted = self._required.union(self.keys) or {"c0"}
        return {column: type_ for column, type_ in self.all_types.items() if column in wanted}

    def require(self, columns: Collection[str], condition: str = "") -> None:
        """Note that a reader needs these columns, in the rows that meet a condition."""
        if self._is_required and self._required.issuperset(columns):
            return
        self._is_required = True
        self._required.update(columns)
        for alias, stage in self.inputs.items():
            stage.require(*self.needs_of(alias))

    def needs_of(self, alias: str) -> tuple[Collection[str], str]:
        """Return the columns that the stage reads of an input, and a condition that the rows it reads all meet."""
        return (), ""

    @abstractmethod
    def sql_over(self, rows: Mapping[str, str]) -> str:
        """Return the stage's query, given what to write in FROM for each input."""

    @abstractmethod
    def changes(self, run: StageContext) -> Changes | None:
        """Return the rows that the stage gains and loses. It is called only if an input has changed."""

    def reads_whole(self, alias: str) -> str | None:
        """Return the construct for which any change of this input means reading all rows of all inputs again."""
        return None

    def lookups(self) -> Iterator[tuple[Stage, list[str]]]:
        """Yield each input whose rows this stage looks up, with the columns that it looks them up by."""
        return iter(())

    @property
    def rereads(self) -> bool:
        """Whether a change may make it read rows of an input that didn't change."""
        return len(self.inputs) > 1 or any(True for _ in self.lookups())

    def origin(self, column: str) -> tuple[Stage, str]:
        """The stage that a column is passed on from, unchanged and unstored, and its name there."""
        return self, column

    @cached_property
    def name(self) -> str:
        """The name of the stage's state: a digest of its SQL, so that one state is never taken for another."""
        return self._name_for(self.sql_over({alias: stage.name for alias, stage in self.inputs.items()}))

    def _name_for(self, sql: str) -> str:
        """Names are stored, and the digest is quick, so a reader could try guesses of a secret against one."""
        for value, stand_in_for_it in self.secrets:
            sql = sql.replace(value, stand_in_for_it)
        return digest(sql, self.types, length=12)

    @cached_property
    def below(self) -> list[Stage]:
        """All the stages that it is made of, each after its inputs, and itself last."""
        return [*dict.fromkeys(found for stage in self.inputs.values() for found in stage.below), self]


class SelectStage(Stage):
    """A stage that is one SELECT, in which a slot stands for each input."""

    def __init__(self, bench: Workbench, select: exp.Select, inputs: Mapping[str, Stage]) -> None:
        self.inputs, self._dialect = inputs, bench.dialect
        self.outputs = {f"c{place}": output for place, output in enumerate(select.expressions)}
        self._texts = {column: self.text_of(output) for column, output in self.outputs.items()}
        self._body = select.copy()
        self._body.set("expressions", [slot("outputs")])
        self._template = self.text_of(self._body)
        stand_ins = {alias: stand_in(stage.all_types) for alias, stage in inputs.items()}
        fields = bench.describe(self._sql(stand_ins, self.outputs))
        if [field.name for field in fields] != list(self.outputs):
            raise NotMaintainable("an expression that gives several columns")
        super().__init__(inputs, dict(fields))
        # A function may give several rows, so it counts even where its value is never read.
        self._required = {column for column, output in self.outputs.items() if _has_effects(output)}

    @property
    def clauses(self) -> exp.Select:
        """The SELECT without its outputs."""
        return self._body

    def text_of(self, node: exp.Expr) -> str:
        return written_back(node, self._dialect)

    def _sql(self, rows: Mapping[str, str], columns: Iterable[str], *more: str) -> str:
        outputs = ", ".join([*(f"{fill(self._texts[it], rows)} AS {it}" for it in columns), *more])
        return fill(self._template, {**rows, "outputs": outputs})

    def sql_over(self, rows: Mapping[str, str], *more_outputs: str) -> str:
        return self._sql(rows, self.types, *more_outputs)

    def needs_of(self, alias: str) -> tuple[Collection[str], str]:
        return columns_in([self._body, *(self.outputs[column] for column in self.types)], alias), ""

    def origin(self, column: str) -> tuple[Stage, str]:
        output = self.outputs[column]
        if isinstance(output, exp.Column) and output.table in self.inputs and not self.is_stored:
            return self.inputs[output.table].origin(output.name)
        return self, column

    def lookup_by(self, alias: str, values: Iterable[exp.Expr]) -> tuple[Stage, list[str]]:
        plain = (value.this if isinstance(value, exp.Cast) else value for value in values)
        return self.inputs[alias], [it.name for it in plain if isinstance(it, exp.Column) and it.table == alias]


def _has_effects(output: exp.Expr) -> bool:
    return any(not isinstance(node, exp.Cast) for node in output.find_all(*_ALWAYS_KEPT))

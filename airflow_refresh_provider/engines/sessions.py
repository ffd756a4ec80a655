"""Runs a third party's engine that was written against ``base``, calling its session in the order that 0.1.0 did."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from airflow_refresh_provider.engines import base
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import (
    Append,
    Capabilities,
    Change,
    Counts,
    KnownColumns,
    MakeCheckpoint,
    Name,
    Obstacle,
    Reader,
    Replace,
    Since,
    Target,
    Transaction,
    Workspace,
    Write,
)
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source


class SessionEngine:
    def __init__(self, engine: base.Engine) -> None:
        self._engine = engine
        # A session says source by source whether it can read new rows.
        self.capabilities = Capabilities(appends=True)

    @contextmanager
    def transaction(self, pipeline: Pipeline, cancellation: Cancellation) -> Iterator[Transaction]:
        with self._engine.session(pipeline, cancellation) as session:

            def reader(source: Source) -> Reader:
                return _SessionReader(session, source, is_stream=source in pipeline.streams)

            yield Transaction(_workspace(session), reader, _SessionWriter(session), session.warnings)

    @contextmanager
    def workspace(self, cancellation: Cancellation) -> Iterator[Workspace]:
        with self._engine.reader(cancellation) as session:
            yield _workspace(session)


def _workspace(session: base.Session) -> Workspace:
    return Workspace(_SessionCompute(session), partial(session.relation, stream=False))


class _SessionCompute:
    def __init__(self, session: base.Session) -> None:
        self.dialect, self._translate, self.describe = session.dialect, session.translate, session.fields
        self.fetch, self.stage = session.fetch, session.stage

    def translate(self, sql: str, dialect: str, known: KnownColumns | None = None) -> str:
        return self._translate(sql, dialect)


@dataclass
class _SessionReader:
    session: base.Session
    source: Source
    is_stream: bool

    def recognizes(self, position: str) -> bool:
        return False

    def compare(self, since: Since) -> Change:
        kind, version, reason, obstacle = self.session.change(self.source, since.first, stream=self.is_stream)
        if obstacle:
            return Change(kind, version, reason, Obstacle(obstacle))
        new_rows = self.rows if since.first is None else partial(self.session.new_rows, self.source, since.first)
        return Change(kind, version, reason, new_rows)

    def rows(self) -> Name:
        return self.session.relation(self.source, stream=self.is_stream)


class _SessionWriter:
    def __init__(self, session: base.Session) -> None:
        self._session, self._target = session, session.target()

    def inspect(self) -> Target:
        return Target(*self._target, self._session.target_fields, self._session.state)

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        session, counts = self._session, None
        if isinstance(write, Append):
            session.append(write.sql, write.rows)
            counts = Counts(write.rows, 0)
        elif isinstance(write, Replace):
            session.keep_state(write.state)
            if session.replace(write.sql, write.rows, compare=write.compare):
                # A session doesn't count the difference, and only our checkpoint says how many rows there were.
                stored = self._target.checkpoint
                counts = Counts(write.rows, json.loads(stored)["rows"] if stored else 0)
        session.commit(checkpoint(counts))

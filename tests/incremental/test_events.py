"""From change events to rows, whatever the order in which the events arrive."""

from itertools import permutations

import pytest

from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.incremental.events import Events
from airflow_refresh_provider.model.cdc import Action, Cdc, Selection
from airflow_refresh_provider.sql.fields import Field
from tests.support.in_memory import keep_rows

UPSERT, DELETE = Action.UPSERT.value, Action.DELETE.value
SHOWN = {"id": "INTEGER", "city": "VARCHAR", "note": "VARCHAR"}
IGNORING_NULLS = Selection()


class Feed:
    """Its events are tuples of an id, a city, a note, a sequence and an action."""

    def __init__(self, bench, **rules):
        cdc = Cdc(("id",), **rules)
        self.bench, self.types = bench, SHOWN | dict.fromkeys(cdc.own_columns, "INTEGER")
        self.events = Events(bench, cdc, [Field(*it) for it in self.types.items()], list(SHOWN))

    def arriving(self, *events):
        return self.events.arriving(f"FROM {keep_rows(self.bench, self.types, events)}")

    def rows(self, *batches):
        """Those of the target after each batch has joined the events that were worth keeping."""
        kept = self.arriving()
        for batch in batches:
            self.events.check_complete(new := self.arriving(*batch))
            all_events = self.events.distinct(f"{kept} UNION ALL {new}")
            kept = f"FROM {self.bench.keep(self.events.worth_keeping(all_events))}"
        return self.bench.fetch(f"FROM ({self.events.rows(kept)}) ORDER BY ALL")


@pytest.mark.parametrize(
    ("rules", "events", "rows"),
    [
        pytest.param(
            {},
            [(1, "Oslo", "a", 1, UPSERT), (1, None, "b", 2, UPSERT), (2, "Rome", "c", 1, UPSERT)],
            [(1, None, "b"), (2, "Rome", "c")],
            id="the latest event wins",
        ),
        pytest.param(
            {},
            [(1, "Oslo", "a", 1, UPSERT), (1, "Rome", "b", 2, UPSERT), (1, "Bern", "c", 3, DELETE)],
            [],
            id="a late event doesn't undo a delete",
        ),
        pytest.param(
            {"ignores_nulls": IGNORING_NULLS},
            [(1, "Oslo", "a", 1, UPSERT), (1, None, "b", 2, UPSERT), (1, None, None, 3, UPSERT)],
            [(1, "Oslo", "b")],
            id="an ignored NULL takes the value before it",
        ),
        pytest.param(
            {"ignores_nulls": IGNORING_NULLS},
            [(1, "Oslo", "a", 1, UPSERT), (1, None, None, 2, DELETE), (1, None, "b", 3, UPSERT)],
            [(1, None, "b")],
            id="no value outlives a delete",
        ),
        pytest.param(
            {"keeps_history": True},
            [(1, "Oslo", "a", 1, UPSERT), (1, "Rome", "a", 2, UPSERT), (1, None, None, 5, DELETE)],
            [(1, "Oslo", "a", 1, 2), (1, "Rome", "a", 2, 5)],
            id="a version ends with the next event",
        ),
        pytest.param(
            {"keeps_history": True, "tracked": Selection(("note",))},
            [(1, "Oslo", "a", 1, UPSERT), (1, "Oslo", "b", 2, UPSERT), (1, "Rome", "b", 3, UPSERT)],
            [(1, "Oslo", "b", 1, 3), (1, "Rome", "b", 3, None)],
            id="an untracked column opens no version",
        ),
    ],
)
def test_the_rows_depend_on_the_set_of_events_alone(bench, rules, events, rows):
    feed = Feed(bench, **rules)
    assert feed.rows(events + events) == rows
    for *first, late in permutations(events):
        assert feed.rows(first, [late]) == rows


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ((1, "Rome", "a", 1, UPSERT), "the key id = 1 and the sequence 1, and they differ in 'city'"),
        ((1, "Oslo", "a", 1, DELETE), "only one is a delete"),
        ((None, "Oslo", "a", 2, UPSERT), "the key id = NULL and the sequence 2, and neither can be NULL"),
        ((2, "Oslo", "a", None, UPSERT), "the key id = 2 and the sequence NULL, and neither can be NULL"),
    ],
)
def test_an_event_that_has_no_place_in_the_order_is_named(bench, other, cause):
    with pytest.raises(SourceError, match=cause):
        Feed(bench).rows([(1, "Oslo", "a", 1, UPSERT)], [other])


def test_a_snapshot_gives_events_only_for_the_keys_that_changed(bench):
    feed = Feed(bench, from_snapshot=True)
    kept = feed.arriving((1, "Oslo", "a", 1, UPSERT), (2, "Rome", "b", 1, UPSERT), (3, "Bern", "c", 1, UPSERT))
    snapshot = feed.arriving((1, "Oslo", "a", 2, UPSERT), (2, "Riga", "b", 2, UPSERT), (4, "Graz", "d", 2, UPSERT))
    events = bench.fetch(f"FROM ({feed.events.of_a_snapshot(kept, snapshot, '2', is_whole=True)}) ORDER BY ALL")
    assert events == [(2, "Riga", "b", 2, UPSERT), (3, None, None, 2, DELETE), (4, "Graz", "d", 2, UPSERT)]


def test_a_snapshot_with_a_key_twice_is_refused(bench):
    feed = Feed(bench, from_snapshot=True)
    snapshot = feed.arriving((1, "Oslo", "a", 1, UPSERT), (1, "Rome", "a", 1, UPSERT))
    with pytest.raises(SourceError, match="several rows with the key id = 1"):
        feed.events.of_a_snapshot(feed.arriving(), snapshot, "1", is_whole=True)

"""A Delta table as a source.

Its position is ``<table id>:<version>:<hash of that commit>``. The id follows the table to any name or folder, and the
hash shows when a restored folder has given the version to another commit. Format 1 has no hash.
"""

from __future__ import annotations

from functools import cache

from airflow_refresh_provider.engines.delta.log import CHANGES, Commit
from airflow_refresh_provider.engines.delta.snapshot import Snapshot
from airflow_refresh_provider.engines.delta.table_changes import SIGN, TableChanges
from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.protocols import Change, ChangeKind, Name, Obstacle, SignedRows, Since

_REWRITES = {"DELETE": "had deletes", "UPDATE": "had updates", "MERGE": "had a merge", "RESTORE": "was restored"}


class DeltaReader:
    def __init__(self, duck: Duck, snapshot: Snapshot) -> None:
        self._duck, self._snapshot = duck, snapshot
        self._all_rows: Name | None = None

    def recognizes(self, position: str) -> bool:
        return position.partition(":")[0] == str(self._snapshot.metadata.id)

    def rows(self) -> Name:
        self._all_rows = self._all_rows or (self._snapshot.all_rows(self._duck),)
        self._duck.row_counts[self._all_rows[0]] = self._snapshot.row_count
        return self._all_rows

    def compare(self, since: Since) -> Change:
        snapshot = self._snapshot
        version = snapshot.table.version()
        position = f"{snapshot.metadata.id}:{version}:{self._hash_of(version)}"
        commits = "is new" if since.first is None else self._commits_after(since.first)
        skipped = [mark for mark in since.skip if mark.startswith("..")][-1:] if isinstance(commits, str) else []
        if since.first and skipped:  # All up to a commit, which is named by its version and its hash.
            commits = self._commits_after(f"{snapshot.metadata.id}:{skipped[0][2:]}")
        if isinstance(commits, str):
            change = Change("lost", position, commits, self.rows, blocking=(f"..{position.partition(':')[2]}",))
        else:
            skipped += [str(commit.version) for commit in commits if str(commit.version) in since.skip]
            kept = self._as_they_bear_on_rows([it for it in commits if str(it.version) not in since.skip])
            kind, reason = _summarize(kept)
            blocking = tuple(str(commit.version) for commit in kept if _rewrites(commit))
            change = Change(kind, position, reason, lambda: self._added_by(kept), tuple(skipped), blocking)
            if kind in ("appended", "rewritten") and not snapshot.maps_columns:
                change = change._replace(signed_rows=self._signed_rows(kept, reason))
        if snapshot.maps_columns:
            return change._replace(
                new_rows=Obstacle("uses column mapping, so only a materialized view can read it, and only whole")
            )
        return change

    def _added_by(self, commits: list[Commit]) -> Name:
        return (self._snapshot.rows_added_by(self._duck, commits),)

    def _changes(self, commits: list[Commit]) -> TableChanges:
        return TableChanges(self._duck, self._snapshot, commits)

    def _signed_rows(self, commits: list[Commit], reason: str) -> SignedRows | Obstacle:
        if any(commit.alters for commit in commits):
            return Obstacle(f"{reason}, and changed its columns")
        if SIGN in map(str.lower, self._snapshot.schema.names):
            return Obstacle(f"{reason}, and has a column named {SIGN}")
        changes = cache(lambda: self._changes(commits))
        return SignedRows(lambda: changes().read(), lambda: changes().estimate())

    def _as_they_bear_on_rows(self, commits: list[Commit]) -> list[Commit]:
        """Each insert into a table with an identity column writes its metadata again, and so does a new comment."""
        if any(commit.alters for commit in commits) and self._snapshot.had_these_columns(commits[0].version - 1):
            return [commit._replace(alters=False) for commit in commits]
        return commits

    def _hash_of(self, version: int) -> str:
        """Empty once log cleanup has removed the commit."""
        commit = self._snapshot.log.commit(version)
        return commit.digest if commit else ""

    def _commits_after(self, position: str) -> list[Commit] | str:
        """The commits since a position, or why there is no way from there to here."""
        if not self.recognizes(position):
            return "was created again"
        _, read_up_to, hash_then = [*position.split(":"), ""][:3]
        if not read_up_to.isdecimal():
            return "has no such commit as 'refresh.skip' names"
        latest, hash_now = self._snapshot.table.version(), self._hash_of(int(read_up_to))
        if int(read_up_to) > latest or (hash_then and hash_now and hash_then != hash_now):
            return "no longer has commits that were read, as after its folder is restored from a backup"
        commits = self._snapshot.log.commits(int(read_up_to), latest)
        return "lost commits to log cleanup before they were read" if commits is None else commits


def _rewrites(commit: Commit) -> bool:
    return commit.removes_rows or (commit.operation == "RESTORE" and bool(commit.added))


def _summarize(commits: list[Commit]) -> tuple[ChangeKind, str]:
    for commit in commits:
        if _rewrites(commit):
            return "rewritten", "had updates or deletes" if CHANGES in commit.info else _REWRITES.get(
                commit.operation, "was overwritten"
            )
    if any(commit.alters for commit in commits):
        return "altered", "changed its columns"
    if any(commit.added for commit in commits):
        return "appended", "has new rows"
    return "none", ""

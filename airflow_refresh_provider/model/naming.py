"""From a name or a path, as it is written, to the source that it means."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.checkouts import locate
from airflow_refresh_provider.model.source import Catalog, FileOptions, Source
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.names import DEFAULT_SCHEMAS, LAKEHOUSE_DIALECT, Written, check_name, fold, split_name


@lru_cache(maxsize=10_000)  # A probe asks at each poll.
def table_parts(source: Source, dialect: str) -> tuple[str, ...]:
    if source.catalog:  # Only backticks leave a capital in a name, and then it is meant.
        parts = filter(None, (source.catalog.database, *source.parts))
        return tuple(fold(part, part != part.lower(), dialect) for part in parts)
    if source.is_in_lower_case and fold("a", False, dialect) == "A":
        return tuple(part.upper() if part.islower() else part for part in source.parts)
    return source.parts or tuple(fold(part, quoted, dialect) for part, quoted in split_name(source.name, dialect))


def table(parts: Sequence[str]) -> Source:
    # A dot inside a part must not read as a separator, or two tables would share a name.
    return Source("table", ".".join(f"`{part}`" if "." in part else part for part in parts), tuple(parts))


def spelling_of(written: Written) -> tuple[str, ...]:
    """Return a name's parts with the capitals that it has in backticks, which a foreign catalog needs. Empty if it has none."""
    parts = tuple(part if quoted else part.lower() for part, quoted in written)
    return parts if any(part != part.lower() for part in parts) else ()


def foreign_table(name: Source, spelling: Sequence[str], catalog: Catalog) -> Source:
    """Return the table that a lakehouse name means, where its first part is a foreign catalog."""
    parts = (*name.parts[1 : max(3 - len(spelling), 1)], *spelling[-2:])
    return replace(table([name.parts[0], *parts]), parts=parts, catalog=catalog)


def parts_of(name: str) -> list[str]:
    """The parts that ``table`` made this name of."""
    return [quoted or plain for quoted, plain in re.findall(r"`([^`]*\.[^`]*)`|([^.]+)", name)]


def _can_name_a_folder(part: str) -> bool:
    return part not in (".", "..") and not re.search(r"[/\\\x00-\x1f]", part) and len(part.encode()) <= 255


class Naming(Struct, frozen=True):
    """How names are read at some point in a file."""

    dialect: str = LAKEHOUSE_DIALECT
    lakehouse: bool = True
    folder: str = ""
    """What relative paths start from."""
    catalog: str | None = None
    schema: str | None = None

    def fold(self, written: Written) -> list[str]:
        return [fold(part, quoted, LAKEHOUSE_DIALECT if self.lakehouse else self.dialect) for part, quoted in written]

    def location(self, path: str) -> str:
        return self._locate(path)[0]

    def files(self, path: str, options: FileOptions) -> Source:
        location, base = self._locate(path)
        return Source("files", location, location=location, files=options, base=base)

    def _locate(self, path: str) -> tuple[str, str]:
        path = re.sub(r"^file:(//)?(?=/)", "", path)
        if re.match(r"\w+://[^/]*:[^/]*@", path):
            raise InvalidValue(
                "A location must not hold a password. Name a connection instead: s3://conn_id@bucket/path."
            )
        if not path.strip():
            raise InvalidValue("The location is empty. Write a path or a URL.")
        return (path.rstrip("/"), "") if "://" in path else locate(path, self.folder)

    def source(self, written: Written) -> Source:
        if self.lakehouse and len(written) == 2 and written[0][0].lower() == "delta" and "/" in written[1][0]:
            location, base = self._locate(written[1][0])
            return Source("delta", f"delta.`{location}`", location=location, base=base)
        parts = self.fold(written)
        if len(parts) == 2 and parts[0] == "live" and self.dialect in SPARK_DIALECTS:
            del parts[0]
        if len(parts) > 3 or not all(parts):
            raise InvalidValue(f"'{'.'.join(parts)}' is not a table name. Write at most catalog.schema.table.")
        schema = self.schema or ("default" if self.lakehouse else None)
        if self.catalog and not schema:
            schema = DEFAULT_SCHEMAS.get(self.dialect)
        catalog = self.catalog or ("main" if self.lakehouse else None)
        if len(parts) == 1 and schema:
            parts.insert(0, schema)
        if len(parts) == 2 and catalog:
            parts.insert(0, catalog)
        for part in parts:
            if self.lakehouse and not _can_name_a_folder(part):
                raise InvalidValue(f"'{part}' can't name a folder of the lakehouse. Use a short name with no slashes.")
        return replace(table(parts), is_in_lower_case=not self.lakehouse and self.fold([("A", False)]) == ["a"])

    def parse(self, text: str) -> Source:
        return self.source(split_name(text, self.dialect))


def named_source(name: str, conn_id: str | None) -> Source:
    """A table that a user named in Python, where a connection's dialect isn't known until it is opened."""
    if not isinstance(name, str) or not name.strip():
        raise InvalidValue(f"A table's name must be a non-empty string, not {name!r}.")
    if conn_id is None:
        return Naming().parse(name)
    check_name(name)
    return Source("table", name.strip())

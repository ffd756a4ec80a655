"""Functions of strings."""

from __future__ import annotations

import itertools
import re
import unicodedata
from functools import partial

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast, join_texts, unified
from airflow_refresh_provider.sql.spark.functions.registry import call, function, python, sql
from airflow_refresh_provider.sql.spark.types import BINARY, BOOLEAN, STRING, Invalid
from airflow_refresh_provider.sql.spark.values import SqlValue, failure, fill, joined, text, whole

_NOT_NEGATIVE = "CASE WHEN $1 < 0 THEN 0 ELSE $1 END"

sql("length len char_length character_length", "string -> int", "length($0)")
sql("length len char_length character_length", "binary -> int", "octet_length($0)")
sql("octet_length", "string -> int", "strlen($0)")
sql("octet_length", "binary -> int", "octet_length($0)")
sql("bit_length", "string -> int", "8 * strlen($0)")
sql("bit_length", "binary -> int", "8 * octet_length($0)")
sql("trim btrim", "string -> string", "trim($0, ' ')")
sql("btrim", "string, string -> string", "trim($0, $1)")
for _name in ("trim", "ltrim", "rtrim"):
    sql(_name, "string, string -> string", f"{_name}($1, $0)")
sql("ltrim", "string -> string", "ltrim($0, ' ')")
sql("rtrim", "string -> string", "rtrim($0, ' ')")
sql("left", "string, int -> string", f"left($0, {_NOT_NEGATIVE})")
sql("right", "string, int -> string", f"right($0, {_NOT_NEGATIVE})")
for _name in ("lpad", "rpad"):
    sql(
        _name,
        "string, int, string=' ' -> string",
        f"CASE WHEN $2 = '' THEN left($0, {_NOT_NEGATIVE}) ELSE {_name}($0, $1, $2) END",
    )
sql(
    "substring substr",
    "string, int, int=2147483647 -> string",
    "substring($0, CASE WHEN $1 = 0 THEN 1 ELSE $1 END, CASE WHEN $2 < 0 THEN 0 ELSE $2 END)",
)
sql("replace", "string, string, string='' -> string", "replace($0, $1, $2)")
sql("translate", "string, string, string -> string", "translate($0, $1, $2)")
sql("repeat", "string, int -> string", "repeat($0, $1)")
sql("space", "int -> string", "repeat(' ', $0)")
sql("contains", "string, string -> boolean", "contains($0, $1)")
sql("startswith", "string, string -> boolean", "starts_with($0, $1)")
sql("endswith", "string, string -> boolean", "ends_with($0, $1)")
sql("instr", "string, string -> int", "instr($0, $1)")
sql("locate position charindex", "string, string -> int", "instr($1, $0)")
sql("ascii", "string -> int", "CASE WHEN $0 = '' THEN 0 ELSE unicode($0) END")
sql("char chr", "bigint -> string", "CASE WHEN $0 < 0 THEN '' ELSE chr(CAST($0 % 256 AS INT)) END")
sql("uuid", "-> string", "uuid()")
sql("quote", "string -> string", r"'''' || replace($0, '''', '\''') || ''''")
sql(
    "find_in_set",
    "string, string -> int",
    "CASE WHEN $0 || $1 IS NOT NULL THEN coalesce(list_position(string_split($1, ','), $0), 0) END",
)
python("upper ucase", "string -> string", if_ascii="upper($0)")(str.upper)
python("lower lcase", "string -> string", if_ascii="lower($0)")(str.lower)


@python("reverse", "binary -> binary")
@python("reverse", "string -> string", if_ascii="reverse($0)")
def _reverse(value: str) -> str:
    return value[::-1]


@python("initcap", "string -> string")
def _initcap(value: str) -> str:
    return " ".join(word[:1].title() + word[1:] for word in value.lower().split(" "))


@function("concat", "any...")
def concat(*parts: SqlValue) -> SqlValue:
    kinds = {part.type.kind for part in parts} - {"void"}
    if kinds == {"array"}:
        arrays = unified(parts)
        present = " AND ".join(f"${n} IS NOT NULL" for n in range(len(arrays)))
        listed = ", ".join(f"${n}" for n in range(len(arrays)))
        return fill(f"CASE WHEN {present} THEN flatten([{listed}]) END", arrays[0].type, *arrays)
    if all(part.type == STRING and part.known is not None for part in parts):
        return text("".join(part.known for part in parts))
    if any(part.type.is_nested for part in parts):
        raise Invalid("concat takes strings, or else arrays. Use array_join or to_json to make a string.")
    type_ = BINARY if kinds == {"binary"} else STRING
    return SqlValue(f"CAST({joined([cast(part, type_) for part in parts], ' || ')} AS {type_.sql})", type_)


@function("concat_ws", "string, any...")
def _concat_ws(separator: SqlValue, *parts: SqlValue) -> SqlValue:
    if any(part.type.kind == "array" for part in parts):
        lists = [
            cast(it if it.type.kind == "array" else call("array", [cast(it, STRING)]), types.array(STRING))
            for it in parts
        ]
        return join_texts(SqlValue(f"flatten([{joined(lists)}])", types.array(STRING)), separator)
    return SqlValue(
        f"concat_ws({separator.sql}, {joined([cast(part, STRING) for part in parts or [text('')]])})", STRING
    )


@function("elt", "int, string, string...")
def _elt(index: SqlValue, *choices: SqlValue) -> SqlValue:
    beyond = failure(f"elt takes an index from 1 to {len(choices)}.")
    template = f"CASE WHEN $0 NOT BETWEEN 1 AND {len(choices)} THEN $2 ELSE list_extract($1, $0) END"
    return fill(template, STRING, index, SqlValue(f"[{joined(choices)}]", types.array(STRING)), beyond.sql)


@function("split_part", "string, string, int")
def _split_part(value: SqlValue, separator: SqlValue, index: SqlValue) -> SqlValue:
    parts = "CASE WHEN $1 = '' THEN [$0] ELSE string_split($0, $1) END"
    template = f"CASE WHEN $0 || $1 || $2 IS NULL THEN NULL WHEN $2 = 0 THEN $3 ELSE coalesce(list_extract({parts}, $2), '') END"
    return fill(template, STRING, value, separator, index, failure("split_part counts from 1, not 0.").sql)


def _like(operator: str, value: SqlValue, pattern: SqlValue, escape: SqlValue) -> SqlValue:
    is_needed = pattern.known is None or escape.constant in pattern.known
    return fill(f"($0 {operator} $1{' ESCAPE $2' * is_needed})", BOOLEAN, value, pattern, escape)


function("like", r"string, string, string='\\'")(partial(_like, "LIKE"))
function("ilike", r"string, string, string='\\'")(partial(_like, "ILIKE"))


@python("locate position charindex", "string, string, int -> int", takes_null=True)
def _locate(wanted: str | None, value: str | None, start: int | None) -> int | None:
    if start is None:
        return 0
    if wanted is None or value is None:
        return None
    return 0 if start < 1 else value.find(wanted, start - 1) + 1 if wanted else 1


@python("substring_index", "string, string, int -> string")
def _substring_index(value: str, separator: str, count: int) -> str:
    if not separator or not count:
        return ""
    # Separators may overlap.
    places = [found.start() for found in re.finditer(f"(?={re.escape(separator)})", value)]
    if abs(count) > len(places):
        return value
    return value[: places[count - 1]] if count > 0 else value[places[count] + len(separator) :]


@python("substring substr", "binary, int, int=2147483647 -> binary")
def _substring(value: bytes | str, start: int, length: int) -> bytes | str:
    first = start - 1 if start > 0 else len(value) + start if start else 0
    return value[max(first, 0) : max(first + length, 0)]


function("left", "binary, int")(lambda value, length: call("substring", [value, whole(1), length]))


@python("overlay", "string, string, int, int=-1 -> string")
@python("overlay", "binary, binary, int, int=-1 -> binary")
def _overlay(value: str, new: str, start: int, length: int) -> str:
    rest = _substring(value, start + (len(new) if length < 0 else length), 2**31)
    return _substring(value, 1, start - 1) + new + rest  # type: ignore[operator,return-value]


@python("lpad", r"binary, int, binary='\0' -> binary")
def _lpad(value: bytes, length: int, pad: bytes) -> bytes:
    return (pad * length)[: max(length - len(value), 0)] + value[: max(length, 0)]


@python("rpad", r"binary, int, binary='\0' -> binary")
def _rpad(value: bytes, length: int, pad: bytes) -> bytes:
    return (value + pad * length)[: max(length, 0)]


@python("levenshtein", "string, string -> int", if_ascii="levenshtein($0, $1)")
def _levenshtein(one: str, other: str) -> int:
    row = list(range(len(other) + 1))
    for letter in one:
        above, row = row, [row[0] + 1]
        for index, opposite in enumerate(other):
            row.append(min(row[-1] + 1, above[index + 1] + 1, above[index] + (letter != opposite)))
    return row[-1]


@function("levenshtein", "string, string, int")
def _levenshtein_up_to(one: SqlValue, other: SqlValue, most: SqlValue) -> SqlValue:
    distance = call("levenshtein", [one, other])
    return fill("CASE WHEN $0 > $1 THEN -1 WHEN $0 <= $1 THEN $0 END", distance.type, distance, most)


@python("soundex", "string -> string")
def _soundex(value: str) -> str:
    if not re.match("[A-Za-z]", value):
        return value
    codes = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "01230127022455012623017202", strict=True))
    first, *rest = (codes.get(letter.upper(), "0") for letter in value)
    digits = [code for code, _ in itertools.groupby([first, *(code for code in rest if code != "7")])]
    return (value[0].upper() + "".join(digits[1:]).replace("0", "") + "000")[:4]


@python("mask", "string, string='X', string='x', string='n', string=None -> string", takes_null=True)
def _mask(value: str | None, upper: str | None, lower: str | None, digit: str | None, other: str | None) -> str | None:
    masks = {"Lu": upper, "Ll": lower, "Nd": digit}
    return value and "".join(masks.get(unicodedata.category(letter), other) or letter for letter in value)


@python("luhn_check", "string -> boolean")
def _luhn_check(value: str) -> bool:
    if not value.isdecimal():
        return False
    return sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(value))) % 10 == 0

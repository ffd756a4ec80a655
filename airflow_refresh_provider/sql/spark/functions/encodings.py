"""Bytes as text, and URLs."""

from __future__ import annotations

import base64
import re
from functools import partial
from urllib.parse import quote_plus, unquote_plus

from airflow_refresh_provider.sql.spark.functions.registry import call, function, python, sql
from airflow_refresh_provider.sql.spark.types import BINARY, STRING, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue, fill, in_python

_CHARSETS = {"us-ascii", "iso-8859-1", "utf-8", "utf-16be", "utf-16le"}
_URL = re.compile(
    r"(?:(?P<PROTOCOL>[A-Za-z][\w+.-]*):)?(?://(?P<AUTHORITY>(?:(?P<USERINFO>[^@/?#]*)@)?(?P<HOST>\[[^]]*\]|[^:/?#]*)[^/?#]*))?"
    r"(?P<FILE>(?P<PATH>[^?#]*)(?:\?(?P<QUERY>[^#]*))?)(?:#(?P<REF>[^#]*))?"
)
_NOT_IN_URLS = re.compile(r'[\x00-\x20"<>\\^`{|}]|%(?![0-9a-fA-F]{2})')

sql("hex", "string -> string", "hex(encode($0))")
sql("hex", "binary -> string", "hex($0)")
function("hex", "number")(lambda value: fill("hex($0)", STRING, call("bigint", [value])))
sql("unhex", "string -> binary", "CASE WHEN regexp_full_match($0, '[0-9a-fA-F]*') THEN unhex($0) END")


@python("base64", "binary -> string")
def _base64(value: bytes) -> str:
    return base64.encodebytes(value).decode().strip().replace("\n", "\r\n")


@python("unbase64", "string -> binary")
def _unbase64(value: str) -> bytes:
    return base64.b64decode(value.encode() + b"==")


def _charset(name: str) -> str:
    if name.lower() not in _CHARSETS:
        raise ValueError(f"The charset '{name}' isn't supported. Choose from: {', '.join(sorted(_CHARSETS))}.")
    return name


@python("encode", "string, string -> binary")
def _encode(value: str, charset: str) -> bytes:
    return value.encode(_charset(charset))


@python("decode", "binary, string -> string")
def _decode(value: bytes, charset: str) -> str:
    return value.decode(_charset(charset))


@python("try_validate_utf8", "binary -> string")
def _valid_text(value: bytes) -> str | None:
    return decoded if (decoded := value.decode(errors="replace")).encode() == value else None


@python("is_valid_utf8", "binary -> boolean")
def _is_valid_utf8(value: bytes) -> bool:
    return _valid_text(value) is not None


@python("make_valid_utf8", "binary -> string")
def _make_valid_utf8(value: bytes) -> str:
    return value.decode(errors="replace")


def _read_binary(value: str, form: str, *, safe: bool) -> bytes | None:
    form, compact = form.lower(), "".join(value.split())
    if form in ("utf-8", "utf8"):
        return value.encode()
    if form == "hex" and re.fullmatch("[0-9a-fA-F]*", value):
        return bytes.fromhex("0" * (len(value) % 2) + value)
    if form == "base64" and re.fullmatch(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}(==)?|[A-Za-z0-9+/]{3}=?)?", compact):
        return _unbase64(compact)
    if not safe:
        raise ValueError(
            f"'{value[:80]}' is not {form}. The forms are hex, base64 and utf-8; try_to_binary gives NULL."
        )
    return None


function("to_binary", "string, string='hex'")(partial(in_python, _read_binary, BINARY, safe=False))
function("try_to_binary", "string, string='hex'")(partial(in_python, _read_binary, BINARY, safe=True))


@function("to_char to_varchar", "binary, string")
def _binary_as_text(value: SqlValue, form: SqlValue) -> SqlValue:
    if (name := form.constant.lower()) not in ("hex", "base64", "utf-8"):
        raise Unchecked(f"with the format '{form.known}'")
    return call("decode", [value, form]) if name == "utf-8" else call(name, [value])


@python("url_encode", "string -> string")
def _url_encode(value: str) -> str:
    return quote_plus(value, safe="*").replace("~", "%7E")


@python("try_url_decode", "string -> string")
def _try_url_decode(value: str) -> str | None:
    return None if re.search(r"%(?![0-9a-fA-F]{2})", value) else unquote_plus(value)


@python("url_decode", "string -> string")
def _url_decode(value: str) -> str:
    if (decoded := _try_url_decode(value)) is None:
        raise ValueError(f"'{value[:80]}' has a % without two hex digits. Use try_url_decode to get NULL.")
    return decoded


@python("try_parse_url", "string, string -> string")
@python("try_parse_url", "string, string, string -> string")
def _try_parse_url(url: str, part: str, key: str | None = None) -> str | None:
    if _NOT_IN_URLS.search(url) or not (found := _URL.fullmatch(url)):
        return None
    if found["PROTOCOL"] and not url.partition(":")[2].startswith("/") and part not in ("PROTOCOL", "REF"):
        return None
    if key is not None:
        pair = re.search(f"(?:&|^){re.escape(key)}=([^&]*)", found["QUERY"] or "")
        return pair[1] if pair and part == "QUERY" else None
    if part in ("HOST", "USERINFO") and not re.fullmatch(r"[A-Za-z0-9.-]+|\[.*\]", found["HOST"] or ""):
        return None
    return (found["AUTHORITY"] or None) if part == "AUTHORITY" else found.groupdict().get(part)


@python("parse_url", "string, string -> string")
@python("parse_url", "string, string, string -> string")
def _parse_url(url: str, part: str, key: str | None = None) -> str | None:
    if _NOT_IN_URLS.search(url) or not _URL.fullmatch(url):
        raise ValueError(f"'{url[:80]}' is no URL. Use try_parse_url to get NULL.")
    return _try_parse_url(url, part, key)

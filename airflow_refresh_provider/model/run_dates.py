"""The values that Airflow derives from a logical date, which a triggered run doesn't have."""

from __future__ import annotations

import re
from collections.abc import Iterable

DATE_NAME = re.compile(
    r"(?:ds|ts)(?:_nodash\w*)?|logical_date|execution_date|(?:prev_)?data_interval_(?:start|end)\w*|prev_(?:start|end)_date_success"
)
TEMPLATE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)


def dates_in_templates(text: str) -> set[str]:
    return set(re.findall(rf"\b(?:{DATE_NAME.pattern})\b", " ".join(TEMPLATE.findall(text))))


def lacking_dates(names: Iterable[str]) -> str:
    return f"Triggered runs have no {', '.join(sorted(names))}. Use what_changed() or dag_run.run_after instead."

"""The two sides of a ``condition_task``."""

from __future__ import annotations

import re
from collections.abc import Mapping

from airflow_refresh_provider.definitions.jobs.bundles import as_text
from airflow_refresh_provider.errors import InvalidValue, did_you_mean


def operand_template(operand: object, parameters: Mapping[str, object]) -> str:
    """Return an operand as a template, with Databricks' references turned into Airflow's."""

    def translate(found: re.Match[str]) -> str:
        match [part.strip("`") for part in re.findall(r"`[^`]*`|[^.]+", found[1].strip())]:
            case ["tasks", task, "values", key]:
                return f"{{{{ ti.xcom_pull(task_ids={task!r}, key={key!r}) }}}}"
            case ["job", "parameters", name] if name in parameters:
                return f"{{{{ params[{name!r}]{' | lower' * isinstance(parameters[name], bool)} }}}}"
            case ["job", "parameters", name]:
                raise InvalidValue(
                    f"The job has no parameter '{name}' with a value.{did_you_mean(name, parameters)} Add it to parameters."
                )
        raise InvalidValue(
            f"{found[0]} isn't supported. Use {{{{tasks.<key>.values.<name>}}}} or {{{{job.parameters.<name>}}}}."
        )

    return re.sub(r"\{\{(.*?)\}\}", translate, as_text(operand))

"""Airflow's login and permissions. A plugin's routes get neither unless they ask."""

from __future__ import annotations

from typing import Any, Literal

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import get_user
from airflow.models.dag import DagModel

Right = Literal["view", "view_runs", "view_code", "trigger", "stop", "pause"]
_RIGHTS: dict[Right, tuple[Any, DagAccessEntity | None]] = {
    "view": ("GET", None),
    "view_runs": ("GET", DagAccessEntity.RUN),
    "view_code": ("GET", DagAccessEntity.CODE),
    "trigger": ("POST", DagAccessEntity.RUN),
    "stop": ("PUT", DagAccessEntity.RUN),
    "pause": ("PUT", None),
}
current_user = get_user


def may(user: Any, right: Right, dag_id: str) -> bool:
    method, entity = _RIGHTS[right]
    details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
    return get_auth_manager().is_authorized_dag(method=method, access_entity=entity, details=details, user=user)


def visible_dag_ids(user: Any) -> set[str]:
    return get_auth_manager().get_authorized_dag_ids(user=user)

"""The page in Airflow's UI."""

from __future__ import annotations

from typing import Any

PREFIX = "/refresh"


class LazyApp:
    """Every Airflow process loads plugins, and only the API server should pay for the page's imports."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_refresh_provider.ui.routes import app

        await app(scope, receive, send)

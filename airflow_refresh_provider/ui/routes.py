"""The page's routes. Each needs Airflow's login, and those about a DAG need the right on that DAG."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta, timezone
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from airflow_refresh_provider.compat.access import Right, current_user, may, visible_dag_ids
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.runtime import connections
from airflow_refresh_provider.status import actions, details, overview, savings
from airflow_refresh_provider.status.overview import Status

User = Annotated[Any, Depends(current_user)]
Action = Literal["refresh", "full-refresh", "stop", "pause", "resume"]

_STATIC = {
    "page.js": "text/javascript",
    "charts.js": "text/javascript",
    "dom.js": "text/javascript",
    "page.css": "text/css",
}
_NEEDS: dict[Action, Right] = {
    "refresh": "trigger",
    "full-refresh": "trigger",
    "stop": "stop",
    "pause": "pause",
    "resume": "pause",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_SAMPLE_ROWS = 20
_LONGEST_CELL = 300
_MOST_RUNS = 3000

app = FastAPI(dependencies=[Depends(current_user)], openapi_url=None)


@app.middleware("http")
async def _add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


@app.exception_handler(RefreshError)
def _explain(_: Request, error: RefreshError) -> Response:
    return JSONResponse({"detail": connections.describe_error(error)}, status_code=409)


def _json(data: object) -> Response:
    """FastAPI's own encoder would take longer than the queries."""
    return Response(msgspec.json.encode(data), media_type="application/json")


def _visible(user: Any) -> list[Status]:
    allowed = visible_dag_ids(user)
    return [status for status in overview.statuses() if status.name in allowed]


def _status(user: Any, dag_id: str, right: Right) -> Status:
    if not (may(user, "view", dag_id) and may(user, right, dag_id)):
        raise HTTPException(403, "You don't have that permission on this DAG.")
    if not (found := overview.statuses(dag_id)):
        raise HTTPException(404, "There is no such pipeline.")
    return found[0]


def _refuse_other_sites(request: Request) -> None:
    """A browser adds the login cookie by itself, but another site can't add this header or hide where it is from."""
    is_marked = "x-requested-with" in request.headers or request.headers.get("authorization", "").lower().startswith(
        "bearer "
    )
    if not is_marked or request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "Actions are only taken from the page itself, or with a bearer token.")


@app.get("/")
def page() -> Response:
    return Response(files(__package__).joinpath("static/index.html").read_bytes(), media_type="text/html")


@app.get("/static/{name}")
def static(name: str) -> Response:
    if name not in _STATIC:
        raise HTTPException(404)
    return Response(files(__package__).joinpath(f"static/{name}").read_bytes(), media_type=_STATIC[name])


@app.get("/api/pipelines")
def pipelines(user: User) -> Response:
    return _json([status.summary() for status in _visible(user)])


@app.get("/api/savings")
def saved(user: User) -> Response:
    return _json(savings.savings(_visible(user), 7, savings.DEFAULT_CRON))


@app.get("/api/pipelines/{dag_id}")
def pipeline(dag_id: str, user: User) -> Response:
    status = _status(user, dag_id, "view_runs")
    definition = details.published(status)
    return _json(
        {
            **details.describe(status, definition),
            "query": definition.pipeline.query.text if definition and may(user, "view_code", dag_id) else None,
            "runs": details.history(status, limit=_MOST_RUNS, since=datetime.now(timezone.utc) - timedelta(hours=48)),
            "may": {right: may(user, right, dag_id) for right in set(_NEEDS.values())},
        }
    )


@app.get("/api/pipelines/{dag_id}/lineage")
def lineage(dag_id: str, user: User) -> Response:
    return _json(details.lineage(_status(user, dag_id, "view"), _visible(user)))


@app.get("/api/pipelines/{dag_id}/columns")
def columns(dag_id: str, user: User) -> Response:
    found, error = details.columns(details.require_pipeline(_status(user, dag_id, "view")))
    return _json({"columns": found, "error": error})


@app.get("/api/pipelines/{dag_id}/sample")
def sample(dag_id: str, user: User) -> Response:
    result = details.sample(details.require_pipeline(_status(user, dag_id, "trigger")), _SAMPLE_ROWS)
    rows = [[None if value is None else str(value)[:_LONGEST_CELL] for value in row] for row in result.rows]
    return _json({"columns": [field.name for field in result.fields], "rows": rows})


@app.post("/api/pipelines/{dag_id}/{action}", dependencies=[Depends(_refuse_other_sites)])
def act(dag_id: str, action: Action, user: User) -> Response:
    status, name = _status(user, dag_id, _NEEDS[action]), user.get_name()
    if action == "stop":
        return _json({"stopped": actions.stop(status, user=name)})
    if action in ("pause", "resume"):
        actions.pause(status, action == "pause", user=name)
        return _json({"paused": action == "pause"})
    return _json({"run_id": actions.start(status, full=action == "full-refresh", user=name, via="ui")})

"""The routes. Every handler is a coroutine, so any number of visitors keep one thread busy at most."""

import functools
import json
import time
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from hivetrain.dashboard import prometheus
from hivetrain.dashboard.events import Kind
from hivetrain.dashboard.guard import Guard
from hivetrain.dashboard.state import DashboardState
from hivetrain.dashboard.views import MOST_POINTS, SortKey, Views
from hivetrain.protocol.overview import MAX_LISTED_PEERS

_STATIC = Path(__file__).with_name("static")

Count = Annotated[int, Query(ge=0, le=2**53)]
MaybeCount = Annotated[int | None, Query(ge=0, le=2**53)]


def make_app(state: DashboardState, private_host: str | None) -> ASGIApp:
    # The framework's own documentation pages would load scripts from the internet.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    views = Views(state)
    exporter, page = prometheus.Exporter(views), (_STATIC / "index.html").read_bytes()

    @app.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return Response(page, media_type="text/html")

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    async def health() -> Response:
        run = views.run()
        is_well = run["phase"] not in ("starting", "no_leader")
        return JSONResponse({"ok": is_well, "phase": run["phase"], "step": run["step"]}, 200 if is_well else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(exporter.text(), media_type=prometheus.CONTENT_TYPE)

    @app.exception_handler(RequestValidationError)
    async def explain(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return JSONResponse({"error": f"{first['loc'][1]}: {first['msg'].replace('Input should', 'it should')}"}, 400)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    app.include_router(_version_1(state, views), prefix="/api/v1")
    app.mount("/static", StaticFiles(directory=_STATIC))
    return Guard(GZipMiddleware(app, compresslevel=3), private_host)


def _version_1(state: DashboardState, views: Views) -> APIRouter:
    api = APIRouter()

    @functools.lru_cache(8)
    def series(revision: int, first: int, last: int | None, points: int) -> str:
        return json.dumps(state.history.series(first, last, points), separators=(",", ":"))

    @functools.lru_cache(1)
    def final_figures(revision: int) -> str:
        return json.dumps(views.final(), separators=(",", ":"))

    @api.get("/run")
    async def run() -> Response:
        state.polled_at = time.monotonic()
        return JSONResponse(views.run())

    @api.get("/history")
    async def history(
        first: Count = 0, last: MaybeCount = None, points: Annotated[int, Query(ge=2, le=MOST_POINTS)] = 500
    ) -> Response:
        return Response(series(state.history.revision, first, last, points), media_type="application/json")

    @api.get("/peers")
    async def peers(
        search: Annotated[str, Query(max_length=200)] = "",
        sort: SortKey = "samples",
        reverse: bool = False,
        offset: Count = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED_PEERS)] = 100,
    ) -> Response:
        return JSONResponse(views.peers(search, sort, reverse, offset, limit))

    @api.get("/peers/{peer}")
    async def one_peer(peer: str) -> Response:
        if (found := views.peer(peer)) is None:
            raise HTTPException(404, "the run has no such peer; take an id from /api/v1/peers")
        return JSONResponse(found)

    @api.get("/events")
    async def events(
        kind: Annotated[list[Kind] | None, Query()] = None,
        peer: str | None = None,
        before: MaybeCount = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    ) -> Response:
        return JSONResponse(views.events(limit, kind or (), peer, before))

    @api.get("/generations")
    async def generations() -> Response:
        return JSONResponse(views.generations())

    @api.get("/final")
    async def final() -> Response:
        if (revision := state.final_revision) is None:
            raise HTTPException(404, "the run has not finished; ask again once its phase is finished")
        return Response(final_figures(revision), media_type="application/json")

    return api

"""The routes of `tiger serve`."""

import asyncio
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware

from ...errors import Damaged, TigerError
from ..sampler import NotFinite
from .batching import Batcher, Busy, Wanted
from .protocol import Generation, Interpolation, answer
from .steps import NoSuchStep, Steps

PAGE = Path(__file__).with_name("page")
POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
MAX_BODY = 2**16  # bytes
STATUSES: dict[type[Exception], int] = {NoSuchStep: 404, Busy: 429, NotFinite: 500}


def make_app(steps: Steps, hosts: list[str]) -> FastAPI:
    """Answers only to the names in `hosts`, so that a site cannot reach it under a name of the site's own."""
    # FastAPI's own pages of documentation load their scripts from other hosts.
    app = FastAPI(title="tiger-gan", docs_url=None, redoc_url=None, max_body_size=MAX_BODY)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)
    app.mount("/page", StaticFiles(directory=PAGE, follow_symlink=True))
    for kind in (TigerError, OSError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refusal)
    batcher = Batcher(steps)

    @app.get("/")
    def page() -> FileResponse:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": POLICY})

    @app.get("/api/model")
    def model() -> dict[str, Any]:
        known = {"name": steps.name, "size": steps.size, "truncation": steps.truncation}
        return {**known, "run": bool(steps.run), "steps": steps.listed()}

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": steps.name, "object": "model", "created": 0, "owned_by": "user"}]}

    @app.post("/v1/images/generations")
    async def generations(request: Generation) -> JSONResponse:
        if request.size not in ("auto", size := f"{steps.size}x{steps.size}"):
            return _error(400, f"This model's images are {size}. Give that size, or none.", "size")
        seeds = range(request.seed, request.seed + request.n)
        made = await batcher.images([Wanted(request.prompt, seed, request.step, request.truncation) for seed in seeds])
        return JSONResponse(await asyncio.to_thread(answer, request, made, [{"seed": seed} for seed in seeds]))

    @app.post("/api/interpolations")
    async def interpolations(request: Interpolation) -> JSONResponse:
        wanted = Wanted(request.prompt, request.seed, request.step, request.truncation)
        made = await batcher.between(wanted, request.other, request.frames)
        notes = [{"seed": request.seed, "other": request.other, "share": i / request.frames} for i in range(len(made))]
        return JSONResponse(await asyncio.to_thread(answer, request, made, notes))

    return app


async def _refusal(_: Any, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return _error(error.status_code, error.detail)
    if isinstance(error, Damaged | OSError):  # their own messages have a path of this machine
        return _error(500, "That checkpoint is damaged, or has just been pruned. Ask for another step.")
    if not isinstance(error, RequestValidationError):
        return _error(STATUSES.get(type(error), 400), str(error))
    fault = error.errors()[0]
    if not (name := next((part for part in fault["loc"][1:] if isinstance(part, str)), None)):
        return _error(400, "The body should be a JSON object with a prompt, sent as application/json.")
    return _error(400, f"{name}: {fault['msg']}.", name)


def _error(status: int, message: str, param: str | None = None) -> JSONResponse:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": param, "code": None}}, status)

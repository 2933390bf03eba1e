"""The ASGI application. It touches no socket and no signal, so it also runs inside a Ray Serve replica."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version
from typing import Protocol

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from server import web
from server.api.openapi import description
from server.api.protocols import API_ROUTERS, error_response
from server.errors import RequestError
from server.http.keys import Keys
from server.http.middleware import FrontMiddleware
from server.service.runtime import Runtime
from server.settings.server import ServerSettings
from speculative import Engine


class Lifecycle(Protocol):
    """What runs behind an app: one model's `Runtime`, or a router's models."""

    failure: str | None
    on_change: Callable[[], None]

    @property
    def serving(self) -> str | None: ...

    @property
    def busy(self) -> bool: ...

    def start(self) -> None: ...

    async def stop(self) -> None: ...


def create_app(
    settings: ServerSettings,
    load_engine: Callable[[], Engine] | None = None,
    front: type[FrontMiddleware] = FrontMiddleware,
) -> FastAPI:
    """The app's lifespan loads the model in the background, and frees it. `app.state.runtime` says how that goes.

    `load_engine` replaces the real load. Raises InputError if the key file cannot be used.
    """
    app = bare_app(settings, Runtime(settings, load_engine), front)
    app.openapi = cache(lambda: description(app))  # type: ignore[method-assign]
    for router in (*[web.router] * settings.webui, *API_ROUTERS):
        app.include_router(router)
    return app


def bare_app(settings: ServerSettings, runtime: Lifecycle, front: type[FrontMiddleware] = FrontMiddleware) -> FastAPI:
    """An app with the checks and the errors, but no route."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        runtime.start()
        try:
            yield
        finally:
            await runtime.stop()

    app = FastAPI(
        title="Forerun",
        summary="An OpenAI-compatible inference server for GGUF models",
        version=version("forerun"),
        lifespan=lifespan,
        # FastAPI's documentation pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        # Such a redirect would lose the prefix.
        redirect_slashes=not settings.api_prefix,
        exception_handlers={HTTPException: _routing_error, RequestValidationError: _parameter_error},
    )
    app.state.settings = settings
    app.state.runtime = runtime
    app.add_middleware(front, settings=settings, keys=Keys(settings))
    return app


async def _routing_error(http: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {http.method} {http.scope['path'][:200]}"
    response = error_response(RequestError(message, status=error.status_code), http.scope["path"])
    response.headers.update(error.headers or {})
    return response


async def _parameter_error(http: Request, error: RequestValidationError) -> Response:
    problem = error.errors()[0]
    param = str(problem["loc"][-1])
    raise RequestError(f"{param}: {problem['msg']}.", param=param, code="invalid_value")

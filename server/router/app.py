"""The router's ASGI application."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import iter_route_contexts

from server import web
from server.api.ollama.listing import about_the_server
from server.api.protocols import API_ROUTERS
from server.args.arguments import Invocation
from server.http.app import bare_app
from server.http.prefix import HEALTH_PATHS
from server.router import ollama, routes
from server.router.relay import relay, roster_of
from server.router.roster import Roster
from server.settings.server import ServerSettings


def create_router(invocation: Invocation[ServerSettings]) -> FastAPI:
    """For several models, or for one that may sleep. Raises UsageError and InputError."""
    settings = invocation.settings
    roster = Roster(invocation)
    app = bare_app(settings, roster)
    # FastAPI's own would describe the router.
    app.router.routes.clear()
    app.add_route("/openapi.json", relay, ["GET"])
    for path in HEALTH_PATHS:
        app.add_route(path, _health, ["GET"])
    for module in (*[routes] * (not roster.single), ollama, *[web] * settings.webui):
        app.include_router(module.router)
    app.include_router(about_the_server)
    # No other path may load a model: the page's need no key.
    for route in iter_route_contexts([route for router in API_ROUTERS for route in router.routes]):
        app.add_route(str(route.path), relay, list(route.methods or ()))
    return app


async def _health(http: Request) -> Response:
    roster_of(http).check_health()
    return JSONResponse({"status": "ok"})

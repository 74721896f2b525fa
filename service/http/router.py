"""FastAPI's router, with routes that call their function directly."""

from __future__ import annotations

from functools import cached_property
from inspect import signature
from typing import Any

from fastapi.routing import APIRoute, APIRouter
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from gemmserve.engine.errors import GemmserveError, shorten, suggest
from gemmserve.service.http.exchange import Exchange

EXCHANGE = "gemmserve"  # its key in a scope


class Route(APIRoute):
    """Its function takes the `Exchange` and any parameters of its path, and returns a `Reply`.

    FastAPI matches and documents it. Solving dependencies is left out, since that costs as much as
    a small product and no route has any.
    """

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Most routes that a request passes can be told from it by how they start."""
        return super().matches(scope) if self._start in scope["path"] else (Match.NONE, {})

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        if scope["method"] not in (self.methods or ()):
            raise _wrong_method(exchange)
        given = scope["path_params"]
        exchange.reply = await self.endpoint(exchange, **{p: given[p] for p in self._parameters})

    @cached_property
    def _start(self) -> str:
        return self.path.partition("{")[0]

    @cached_property
    def _parameters(self) -> list[str]:
        return list(signature(self.endpoint).parameters)[1:]


def new_router(**options: Any) -> APIRouter:
    """Routes are tried in the order in which they are added."""
    # No redirect of a final slash, since curl follows none and would print nothing.
    return APIRouter(route_class=Route, default=_no_such_route, redirect_slashes=False, **options)


def _wrong_method(exchange: Exchange) -> GemmserveError:
    scope = exchange.scope
    routes = [route for route in scope["router"].routes if route.matches(scope)[0] != Match.NONE]
    allowed = ", ".join(sorted({method for route in routes for method in route.methods}))
    exchange.reply_headers.append((b"allow", allowed.encode()))
    cure = "upload with PUT, as curl -T does" if "PUT" in allowed else f"use {allowed}"
    message = f"{shorten(scope['path'], 60)} does not take {scope['method']}; {cure}"
    return GemmserveError(message, "method_not_allowed")


async def _no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    path = shorten(scope["path"], 60)
    if path.endswith("/"):
        cure = "drop the final /"
    elif path.endswith("/embeddings"):
        cure = "it is /v1/embeddings, so an OpenAI client's base URL ends in one /v1"
    elif path.endswith("/rerank"):
        cure = "it is /v1/rerank or /v2/rerank, so a Cohere client's base URL has no path"
    elif path.startswith("/v2/"):
        cure = "/docs lists those under /v2, and a model is loaded by PUT /models/NAME"
    else:
        paths = (route.path for route in scope["router"].routes)
        cure = suggest(path, dict.fromkeys(one for one in paths if one.count("/") == 1 < len(one)))
    raise GemmserveError(f"there is no route {path}; {cure}", "not_found")

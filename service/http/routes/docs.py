"""`/docs`: Swagger UI, with its files served from here so that it works without the internet."""

from __future__ import annotations

from functools import cache, partial
from importlib.resources import files

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html

from gemmserve.engine.errors import GemmserveError
from gemmserve.service.http.exchange import Exchange
from gemmserve.service.http.routes import schemas
from gemmserve.service.wire.reply import Reply, json_reply

_SCRIPT, _STYLE, _ICON = "swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"
_FILES = {_SCRIPT: "text/javascript", _STYLE: "text/css", _ICON: "image/png"}
PATHS = ("/", "/docs", "/openapi.json", *(f"/docs/{name}" for name in _FILES))


def add_routes(router: APIRouter, needs_key: bool) -> None:
    """Links are relative, so the page also works under a proxy's prefix."""

    @cache
    def document() -> schemas.Schema:
        return schemas.document(router, needs_key)

    get = partial(
        router.api_route, methods=["GET", "HEAD"], include_in_schema=False, response_model=None
    )

    @get("/openapi.json")
    async def openapi(exchange: Exchange) -> Reply:
        return json_reply(document())

    @get("/")
    async def index(exchange: Exchange) -> Reply:
        exchange.reply_headers.append((b"location", b"docs"))
        return Reply([b"This is gemmserve; see /docs\n"], "text/plain", 307)

    @get("/docs")
    async def page(exchange: Exchange) -> Reply:
        html = get_swagger_ui_html(
            openapi_url="openapi.json",
            title="gemmserve",
            swagger_js_url=f"docs/{_SCRIPT}",
            swagger_css_url=f"docs/{_STYLE}",
            swagger_favicon_url=f"docs/{_ICON}",
            swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
        )
        return Reply([html.body], "text/html; charset=utf-8")

    @get("/docs/{name}")
    async def file(exchange: Exchange, name: str) -> Reply:
        if name not in _FILES:
            raise GemmserveError("there is no such page; see /docs", "not_found")
        return Reply([_read(name)], _FILES[name])


@cache
def _read(name: str) -> bytes:
    return (files("fastapi_swagger.resources") / name).read_bytes()

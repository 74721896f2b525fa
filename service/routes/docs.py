"""`/docs`: Swagger UI, with its files served from here so that it works without the internet."""

from __future__ import annotations

from importlib.resources import files

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, PlainTextResponse

from gemmserve.engine.errors import GemmserveError

_SCRIPT, _STYLE, _ICON = _FILES = "swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"
PATHS = ("/", "/docs", "/openapi.json", *(f"/docs/{name}" for name in _FILES))


def add_routes(app: FastAPI) -> None:
    """Links are relative, so the page also works under a proxy's prefix."""

    @app.get("/", include_in_schema=False)
    async def index() -> PlainTextResponse:
        return PlainTextResponse("This is gemmserve; see /docs\n", 307, {"location": "docs"})

    @app.get("/docs", include_in_schema=False)
    async def page() -> HTMLResponse:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title=app.title,
            swagger_js_url=f"docs/{_SCRIPT}",
            swagger_css_url=f"docs/{_STYLE}",
            swagger_favicon_url=f"docs/{_ICON}",
            swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
        )

    @app.get("/docs/{name}", include_in_schema=False)
    async def file(name: str) -> FileResponse:
        if name not in _FILES:
            raise GemmserveError("there is no such page; see /docs", "not_found")
        return FileResponse(str(files("fastapi_swagger.resources") / name))

"""The routes, put together behind the guard."""

import base64
import hashlib
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from plmforge.server import openai, tei
from plmforge.server.errors import Refusal, refusal
from plmforge.server.guard import Guard
from plmforge.server.service import Service
from plmforge.support.pages import templates


def create_app(service: Service, key: str | None) -> FastAPI:
    app = FastAPI(
        title="plmforge",
        version=version("plmforge"),
        docs_url=None,  # These two pages load their scripts from another host.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.include_router(tei.router(service))
    app.include_router(openai.router(service))
    page, policy = _page()

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    @app.get("/health")
    async def health() -> dict[str, str]:
        """It answers once the model is ready, and needs no key."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        found = generate_latest(service.metrics.registry)
        return Response(found, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        cause = Refusal(error.status_code, f"{error.detail}. /openapi.json lists the routes.")
        response = refusal(cause, request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    schema: dict[str, Any] = app.openapi()
    if key:
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"], schema["paths"]["/health"]["get"]["security"] = [{"key": []}], []
    app.add_middleware(Guard, key, service.limits, service.metrics, {"/", *schema["paths"]})
    return app


def _page() -> tuple[str, str]:
    """The page, and a policy under which only its own script runs and nothing else loads."""
    script = (files("plmforge.server") / "page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return templates("plmforge.server").get_template("page.html").render(script=script), policy

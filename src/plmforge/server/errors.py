"""Refusals, in the form that each route's clients expect."""

import traceback
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError
from starlette.responses import Response

from plmforge.support.console import log
from plmforge.support.errors import InputError

# As text-embeddings-inference names them.
KINDS = {424: "Backend", 429: "Overloaded", 500: "Backend"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
OPENAI_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Problem(BaseModel):
    error: str
    error_type: str


class OpenAICause(BaseModel):
    message: str
    type: str
    param: None = None
    code: None = None


class OpenAIProblem(BaseModel):
    error: OpenAICause


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def problem(error: Exception, path: str) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status, message = _cause(error)
    if not path.startswith("/v1/"):
        return status, Problem(
            error=message, error_type=KINDS.get(status, "Validation")
        ).model_dump()
    status = 400 if status == 422 else status
    cause = OpenAICause(message=message, type=OPENAI_KINDS.get(status, "invalid_request_error"))
    return status, OpenAIProblem(error=cause).model_dump()


def refusal(error: Exception, path: str) -> Response:
    status, body = problem(error, path)
    return Json(body, status, HEADERS.get(status))


def _cause(error: Exception) -> tuple[int, str]:
    if isinstance(error, InputError):
        return error.status if isinstance(error, Refusal) else 422, str(error)
    # An exception's own words may quote the request, so only its kind and its place are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error(f"A request failed with {type(error).__name__}:\n{frames}")
    return 500, "The server failed. Its log says where."


def malformed(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, first["loc"]))[:100] or "The body"
    return Refusal(400 if first["type"] == "json_invalid" else 422, f"{place}: {first['msg']}.")

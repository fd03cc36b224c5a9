"""What the two families of routes share."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, get_type_hints

from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError
from starlette.requests import Request
from starlette.responses import Response

from plmforge.server.errors import Refusal, malformed
from plmforge.server.service import while_connected
from plmforge.text.cells import cell_text
from plmforge.text.windows import Text

Count = Annotated[int, Field(ge=1, le=2**31)]

CAUSES = {
    400: "The body is no JSON, or its input is empty or unusable.",
    401: "The API key is missing or wrong.",
    403: "The Host or the Origin is not this machine.",
    413: "The body, the batch or a text is too large.",
    422: "A field is wrong.",
    424: "The model cannot do this.",
    429: "The queue is full.",
}


class Body(BaseModel):
    """Fields that it does not know are ignored, as both of the copied interfaces do."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def example(body: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


def one_of(forms: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("form", f"Give {forms}") from None

    return WrapValidator(validate)


def problems(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": shape, "description": cause} for status, cause in CAUSES.items()}


class JsonRoute(APIRoute):
    """Parses the body that the guard read, in one step and whatever its content type."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if not (shape := get_type_hints(self.endpoint).get("body")):
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                body = shape.model_validate_json(request.scope["body"])
            except ValidationError as error:
                raise malformed(error) from None
            response: Response = await while_connected(request, self.endpoint(body))
            return response

        return handle


def texts_to_embed(texts: list[str]) -> list[Text]:
    if "" in texts:
        raise Refusal(400, f"Input {texts.index('')} is empty.")
    return [(cell_text(text),) for text in texts]

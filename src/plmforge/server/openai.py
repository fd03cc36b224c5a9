"""`/v1`: embeddings, completions and the list of models, for OpenAI's clients."""

import base64
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import Response, StreamingResponse

from plmforge.inference.generation.writer import Writer
from plmforge.server.errors import Json, OpenAIProblem, Refusal, problem
from plmforge.server.routes import Body, Count, JsonRoute, example, one_of, problems, texts_to_embed
from plmforge.server.service import Service
from plmforge.server.writing import Piece
from plmforge.tasks.prompts import Prompt

Texts = Annotated[
    str | list[str] | list[int] | list[list[int]], one_of("a text, or a list of texts")
]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
Unused = Annotated[float | None, Field(description="Only 0 is supported.")]

EVENTS: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}
UNSUPPORTED = "frequency_penalty presence_penalty logit_bias logprobs suffix tools".split()


class EmbeddingsRequest(Body):
    model_config = example({"input": "One text"})
    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None


class StreamOptions(Body):
    include_usage: bool | None = None


class Sampling(Body):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Count | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    seed: int | None = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Field(max_length=16)] | None,
        one_of("up to 16 texts, each of 1 to 200 characters"),
    ] = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    frequency_penalty: Unused = None
    presence_penalty: Unused = None
    logit_bias: dict[str, float] | None = None
    logprobs: bool | int | None = None


class CompletionRequest(Sampling):
    model_config = example({"prompt": "Once upon", "max_tokens": 8})
    prompt: Texts
    echo: bool | None = None
    best_of: int | None = None
    suffix: str | None = None


class Part(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: str
    content: Annotated[str | list[Part], one_of("a text, or a list of parts that are texts")]


class ChatRequest(Sampling):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: list[Any] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = 0
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class Choice(BaseModel):
    index: int
    text: str = ""
    message: dict[str, str] | None = None
    finish_reason: Literal["stop", "length"]


class Completion(BaseModel):
    id: str
    object: Literal["text_completion", "chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: Usage


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute, responses=problems(OpenAIProblem))
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "plmforge",
    }

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        """The one model. Requests reach it whichever `model` they name."""
        return {"object": "list", "data": [card]}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != service.name:
            raise Refusal(404, f"The only model here is {service.name}.")
        return card

    @routes.post("/embeddings", response_model=Embeddings)
    async def embeddings(body: EmbeddingsRequest) -> Response:
        """A vector of length 1 for each text."""
        mend = "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."
        texts = texts_to_embed(_texts(service, body.input, mend))
        vectors, tokens = await service.embed(texts, None, body.dimensions, normalize=True)
        packs = body.encoding_format == "base64"
        data = [
            {
                "object": "embedding",
                "index": i,
                "embedding": base64.b64encode(v).decode() if packs else v,
            }
            for i, v in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return Json({"object": "list", "data": data, "model": service.name, "usage": usage})

    @routes.post("/completions", response_model=Completion, responses=EVENTS)
    async def completions(body: CompletionRequest) -> Response:
        """The continuation of each prompt. It is greedy unless asked otherwise."""
        prompts, echoed = _texts(service, body.prompt), set[int]()
        if body.best_of not in (None, 1, body.n):
            raise Refusal(400, "best_of is not supported.")
        service.limits.check_size(sum(map(len, prompts)) * (body.n or 1))

        def worded(piece: Piece) -> dict[str, Any]:
            opens = body.echo and piece.index not in echoed
            echoed.add(piece.index)
            return {"text": (prompts[piece.index // (body.n or 1)] if opens else "") + piece.text}

        return await _complete(service, body, prompts, "text_completion", worded)

    @routes.post("/chat/completions", response_model=Completion, responses=EVENTS)
    async def chat(body: ChatRequest) -> Response:
        """The next message, from a model that has a chat template."""
        messages, begun = [*map(_message, body.messages)], set[int]()
        body.max_tokens = body.max_completion_tokens or body.max_tokens

        def worded(piece: Piece) -> dict[str, Any]:
            role = {} if piece.index in begun else {"role": "assistant"}
            begun.add(piece.index)
            return {"delta" if body.stream else "message": role | {"content": piece.text}}

        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return await _complete(service, body, [messages], kind, worded)

    return routes


def _texts(service: Service, given: Any, mend: str = "") -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if texts and not isinstance(texts[0], str):
        message = "Send text. Token ids may come from another vocabulary, and are refused."
        raise Refusal(400, f"{message} {mend}".strip())
    service.limits.check_count(len(texts))
    return list(texts)


def _message(message: Message) -> dict[str, str]:
    content = message.content
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return {"role": "system" if message.role == "developer" else message.role, "content": text}


def _writer(service: Service, body: Sampling) -> Writer:
    writer = service.writing.writer
    asked = [name for name in UNSUPPORTED if getattr(body, name, None)]
    if asked := asked + ["logprobs"] * (type(body.logprobs) is int):  # 0 asks for some, too.
        raise Refusal(400, f"{asked[0]} is not supported.")
    options = body.model_dump(
        include={"temperature", "top_p", "top_k", "repetition_penalty", "stop"}
    )
    if body.top_p in (0, 1):  # Clients send 1 unasked. It leaves out no token, and 0 all but one.
        options |= {"top_p": None} | ({} if body.top_p else {"temperature": 0})
    seed = None if body.seed is None else body.seed % 2**64
    # Relative positions set no bound of their own, and the cache is sized by this.
    most = max(service.model.config.window, writer.search.max_new_tokens or 0)
    limit = body.max_tokens and min(body.max_tokens, most)
    return writer.asked(options | {"max_new_tokens": limit, "seed": seed})


async def _complete(
    service: Service,
    body: Sampling,
    prompts: Sequence[Prompt],
    kind: str,
    worded: Callable[[Piece], dict[str, Any]],
) -> Response:
    writer, copies = _writer(service, body), body.n or 1
    service.limits.check_count(len(prompts) * copies)
    distinct = await service.sources(writer, prompts)
    sources, read = [own for own in distinct for _ in range(copies)], sum(map(len, distinct))
    head = {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": service.name,
    }

    def choice(piece: Piece) -> dict[str, Any]:
        finish = "stop" if piece.finish == "end" else piece.finish
        return {"index": piece.index, **worded(piece), "logprobs": None, "finish_reason": finish}

    def usage(written: int) -> dict[str, Any]:
        counts = Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)
        return {"usage": counts.model_dump()}

    async def events() -> AsyncIterator[bytes]:
        written = 0
        try:
            async with aclosing(service.writing.write(writer, sources, streams=True)) as pieces:
                async for piece in pieces:
                    written += piece.tokens if piece.finish else 0
                    yield _event(head | {"choices": [choice(piece)]})
        except Exception as error:  # The status is sent already.
            yield _event(problem(error, "/v1/")[1])
            return
        if body.stream_options and body.stream_options.include_usage:
            yield _event(head | {"choices": []} | usage(written))
        yield b"data: [DONE]\n\n"

    if body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events(), headers=headers, media_type="text/event-stream")
    found = await service.written(writer, sources)
    return Json(head | {"choices": [*map(choice, found)]} | usage(sum(p.tokens for p in found)))


def _event(content: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"

"""`/predict`, `/embed`, `/rerank` and `/info`, as text-embeddings-inference has them."""

import asyncio
from importlib.metadata import version
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import Response

from plmforge.server.errors import Json, Problem, Refusal
from plmforge.server.routes import Body, Count, JsonRoute, example, one_of, problems, texts_to_embed
from plmforge.server.service import SCORED, Cut, Outputs, Predictions, Service
from plmforge.tasks.multilabel import Multilabel
from plmforge.tasks.task import Scores, sigmoid
from plmforge.text.cells import cell_text, exact_text
from plmforge.text.examples import COUNTED, given_texts
from plmforge.text.windows import Text

Sides = Annotated[list[str], Field(min_length=1, max_length=2)]
Row = dict[str, str | float | list[str] | None]

MOST_SCORES = 2**18
VALUE_NAMES = {"regression": "value", "rerank": "relevance", "embedding": "similarity"}


class Truncating(Body):
    truncate: Annotated[
        bool | None, Field(description="Cut texts to one window. By default they are read whole.")
    ] = False
    truncation_direction: Literal["Left", "Right", "left", "right"] = "Right"

    @property
    def cut(self) -> Cut:
        left = self.truncation_direction.lower() == "left"
        return None if not self.truncate else "left" if left else "right"


class PredictRequest(Truncating):
    model_config = example({"inputs": "My card has not arrived"})
    inputs: Annotated[
        str | Sides | list[Sides] | Row | list[Row],
        one_of('a text, a pair ["a", "b"], a batch [["a"], ["b"]], or rows as objects'),
    ]
    raw_scores: bool = False
    top_k: Count | None = None


class EmbedRequest(Truncating):
    model_config = example({"inputs": ["One text", "Another"]})
    inputs: Annotated[
        str | list[int] | list[str | list[int]],
        one_of("a text or its token ids, or a list of those"),
    ]
    normalize: bool = True
    dimensions: Count | None = None
    prompt_name: None = None


class RerankRequest(Truncating):
    model_config = example({"query": "Where?", "texts": ["Here", "Now"]})
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class Label(BaseModel):
    score: float
    label: str
    given: Annotated[bool, Field(description="With thresholds: whether it is an answer.")] = True


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


def router(service: Service) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, responses=problems(Problem))
    one = list[Label] | dict[str, Any]

    @routes.post("/predict", response_model=one | list[one])
    async def predict(body: PredictRequest) -> Response:
        """Labels, best first. A task that has none answers as `plmforge predict` does."""
        if service.task == "encoder":
            raise Refusal(424, f"{service.name} has no head to predict with. Use /embed.")
        given: Any = body.inputs
        is_batch = isinstance(given, list) and not (given and isinstance(given[0], str))
        texts = await _inputs(service, given if is_batch else [given])
        found = await _answers(service, body, texts)
        return Json(found if is_batch else found[0])

    @routes.post("/embed", response_model=list[list[float]])
    async def embed(body: EmbedRequest) -> Response:
        """A vector for each text."""
        given: Any = body.inputs
        is_batch = isinstance(given, list) and not (given and isinstance(given[0], int))
        service.limits.check_count(len(items := given if is_batch else [given]))
        texts = [own if isinstance(own, str) else _decoded(service, own) for own in items]
        vectors, _ = await service.embed(
            texts_to_embed(texts), body.cut, body.dimensions, normalize=body.normalize
        )
        return Json(vectors)

    @routes.post("/rerank", response_model=list[Rank])
    async def rerank(body: RerankRequest) -> Response:
        """The texts' places, from the most relevant to the query."""
        if service.task not in VALUE_NAMES or len(service.sides) != 2:
            raise Refusal(424, f"{service.name} does not give one score to a pair of texts.")
        service.limits.check_count(len(body.texts))
        if not (query := cell_text(body.query)):
            raise Refusal(400, "The query is empty.")
        pairs = [(query, cell_text(text)) for text in body.texts]
        outputs = await service.run(Outputs(service.models[body.cut]), pairs, body.cut)
        raw = np.stack(outputs)
        scores = (raw if body.raw_scores else _scores(service, raw))[:, 0].tolist()
        return Json(
            [
                {"index": i, "score": scores[i]}
                | ({"text": body.texts[i]} if body.return_text else {})
                for i in np.argsort(-raw[:, 0], kind="stable").tolist()
            ]
        )

    @routes.get("/info")
    async def info() -> dict[str, Any]:
        """The model, and the server's limits."""
        return _info(service)

    return routes


async def _inputs(service: Service, items: list[Any]) -> list[Text]:
    service.limits.check_count(len(items))
    model, names = service.model, service.sides
    if isinstance(items[0], dict):
        texts = await asyncio.to_thread(given_texts, items, *model.reads)
    else:
        read = (
            exact_text if service.task == "generation" or model.reads[1] in COUNTED else cell_text
        )
        texts = [(read(item),) if isinstance(item, str) else (*map(read, item),) for item in items]
    if len(texts) != len(items):
        raise Refusal(400, "A row is empty.")
    takes_pairs = service.task in SCORED or len(names) > 1
    for index, text in enumerate(texts):
        if not any(map(str.strip, text)):
            raise Refusal(400, f"Input {index} is empty.")
        if len(text) < len(names):
            form = '["a", "b"]' if len(names) == 2 else "an object"
            raise Refusal(422, f"Input {index} needs its {' and '.join(names)}, as {form}.")
        if len(text) > 1 and not takes_pairs:
            raise Refusal(
                422, f'Input {index} is a pair, and the model reads single texts: [["a"], ["b"]].'
            )
    return texts


async def _answers(service: Service, body: PredictRequest, texts: list[Text]) -> list[Any]:
    model = service.models[body.cut]
    if service.task == "generation":
        writer, config = service.writing.writer, model.config
        if body.cut:  # Without a decoder, the answer must fit in the same window.
            room = config.window if config.network.decoder else config.window * 3 // 4
            writer = writer.asked({"max_length": min(room, config.max_length or room)})
        sources = await service.sources(writer, [text for (text,) in texts])
        return [
            {"output": p.text, "finish": p.finish} for p in await service.written(writer, sources)
        ]
    tasks = [model.task] if service.task in SCORED else model.tasks.values()
    labels = sum(min(len(task.config.labels), body.top_k or 2**31) for task in tasks)
    masks = _masks(texts) * (body.top_k or 1) if service.task == "masks" else 0
    if (count := len(texts) * labels + masks) > MOST_SCORES:
        raise Refusal(
            413, f"The answer would have {count:,} scores. Split the request, or set a small top_k."
        )
    if service.task in SCORED:
        outputs = np.stack(await service.run(Outputs(model), texts, body.cut))
        return _labels(service, outputs, body)
    if body.cut == "left" and service.task == "extract":
        raise Refusal(422, "A summary's text can be truncated only on the right.")
    return await service.run(Predictions(model, body.top_k), texts, body.cut)


def _masks(texts: list[Text]) -> int:
    from plmforge.inference.fill_masks import MASK

    counts = [len(MASK.findall(text[0])) for text in texts]
    if 0 in counts:
        raise Refusal(422, f"The model fills masks, and input {counts.index(0)} has no [MASK].")
    return sum(counts)


def _scores(service: Service, outputs: Scores) -> Scores:
    task = service.model.task
    if isinstance(task, Multilabel):
        return task.chances(outputs)
    return sigmoid(outputs) if service.task == "rerank" else task.scores(outputs)


def _labels(service: Service, outputs: Scores, body: PredictRequest) -> list[list[dict[str, Any]]]:
    task, chances = service.model.task, _scores(service, outputs)
    names = task.config.labels or [VALUE_NAMES[service.task]]
    scores = outputs[:, : len(names)] if body.raw_scores else chances
    orders = np.argsort(-scores, kind="stable")[:, : body.top_k]
    ranked = zip(orders.tolist(), np.take_along_axis(scores, orders, 1).tolist(), strict=True)
    found = [
        [{"score": score, "label": names[i]} for i, score in zip(order, own, strict=True)]
        for order, own in ranked
    ]
    if isinstance(task, Multilabel):
        given = task.given(chances)
    elif task.config.threshold is not None:
        best = np.arange(len(names)) == chances.argmax(1)[:, None]
        given = best & (chances >= task.config.threshold)
    else:
        return found
    for labels, flags in zip(found, np.take_along_axis(given, orders, 1).tolist(), strict=True):
        for label, flag in zip(labels, flags, strict=True):
            label["given"] = flag
    return found


def _decoded(service: Service, ids: list[int]) -> str:
    tokenizer = service.model.bundle.described.tokenizer
    if not all(0 <= token < tokenizer.size for token in ids):
        raise Refusal(422, f"The model's token ids lie between 0 and {tokenizer.size - 1:,}.")
    return tokenizer.decode(ids, plain=True)


def _info(service: Service) -> dict[str, Any]:
    model, limits, task = service.model, service.limits, service.task
    kind: dict[str, Any] = {
        "embedding": {"pooling": model.config.vector_pooling.replace("first", "cls")}
    }
    if task in SCORED and task != "embedding":
        names = model.labels or [VALUE_NAMES[task]]
        labels = {
            "id2label": {str(index): name for index, name in enumerate(names)},
            "label2id": {name: index for index, name in enumerate(names)},
        }
        kind = {"reranker" if task == "rerank" else "classifier": labels}
    return {
        "model_id": service.name,
        "model_dtype": model.precision.replace("fp", "float").replace("bf", "bfloat"),
        "model_type": kind,
        "max_concurrent_requests": limits.max_queue,
        "max_input_length": model.config.window,
        "max_batch_tokens": limits.max_batch * model.config.window,
        "max_client_batch_size": limits.max_batch,
        "auto_truncate": model.config.max_length is not None,
        "tokenization_workers": 1,
        "version": version("plmforge"),
        "task": task,
        "inputs": service.sides,
    }

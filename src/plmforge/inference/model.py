"""A loaded model, ready to answer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

import numpy as np

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.model import TaskConfig
from plmforge.inference.engine import (
    Engine,
    Vectors,
    encode_texts,
    encode_tokens,
    merge_windows,
    runs_on_graphs,
)
from plmforge.inference.generation import engines
from plmforge.inference.generation.writer import Writer, in_order, warn_of_cuts
from plmforge.inference.graph_engine import GraphEngine
from plmforge.nn.config import Pooling
from plmforge.nn.layout import Ints
from plmforge.support.cores import thread_count
from plmforge.support.errors import InputError, listing, unknown
from plmforge.tasks.batches import runs
from plmforge.tasks.embedding import unit_length
from plmforge.tasks.kinds import task_for
from plmforge.tasks.prompts import Prompt, Prompter, given_prompts
from plmforge.tasks.tagging import Tagging
from plmforge.tasks.task import Encoded, Prediction, Scores, Task
from plmforge.text.columns import Columns
from plmforge.text.examples import PAIRED, given_texts
from plmforge.text.tables import Data
from plmforge.text.task_columns import Kind
from plmforge.text.windows import Text, Windows, in_chunks

if TYPE_CHECKING:
    from plmforge.inference.torch_engine import TorchEngine

CHUNK_ROWS, CHUNK_CHARACTERS = 1024, 2**18
MOST_TOKEN_VECTORS = 2**16


class Model:
    """Its methods take a list of texts, of pairs or of dicts, or a data frame."""

    def __init__(
        self,
        bundle: Bundle,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.bundle, self.config = bundle, bundle.described.config
        self.report: dict[str, Any] = bundle.described.record
        """The settings and scores of the run that made it."""
        threads = thread_count(threads)
        self._hardware = device, precision, threads
        self._on_graphs = on_graphs = runs_on_graphs(bundle, device, precision)
        # Only an embedding model's int8 weights were checked against its vectors.
        embeds = self.config.task and self.config.task.kind == "embedding"
        exact = precision if precision != "auto" else bundle.precision if embeds else "fp32"
        if on_graphs:
            self._on_torch = cache(partial(_open_on_torch, bundle, "cpu", "fp32", threads))
            answering = bundle.precision if precision == "auto" else precision
            self._answering: Engine = GraphEngine(bundle, answering, threads, self._on_torch)
            self._embedding: Engine = GraphEngine(bundle, exact, threads, self._on_torch)
            self.precision = answering
            """That in which it answers."""
        else:
            answers = self.config.network.head or self.config.tasks or self.config.generation
            wanted = precision if answers or precision != "auto" else "fp32"
            self._on_torch = cache(partial(_open_on_torch, bundle, device, wanted, threads))
            self._answering = self._embedding = engine = self._on_torch()
            self.precision = "bf16" if engine.hardware.dtype.itemsize == 2 else "fp32"
        if bundle.fallback:
            larger = bundle.fallback.bundle
            own = "auto" if precision == "int8" and not larger.int8 else precision
            self._larger = Model(larger, "cpu" if on_graphs else device, own, threads)

    def like(self, bundle: Bundle) -> Model:
        """Another model on the same hardware."""
        return Model(bundle, *self._hardware)

    def cutting(self, *, start: bool) -> Model:
        """The same model on the same engines, which cuts a text that passes one window."""
        twin, config = copy(self), self.config
        twin.config = config.but(max_length=min(config.window, config.max_length or config.window))
        described = replace(self.bundle.described, config=twin.config, cuts_start=start)
        twin.bundle = replace(self.bundle, described=described)
        return twin

    @property
    def on_torch(self) -> TorchEngine:
        return self._on_torch()

    @cached_property
    def writer(self) -> Writer:
        bundle, (_, precision, threads) = self.bundle, self._hardware
        if not self.config.generation:
            raise InputError(
                f"{bundle.described.name} does not generate text. Use a model such as "
                "google/flan-t5-small, or train one with --task seq2seq."
            )
        prompter = Prompter.of(bundle.described)
        if self._on_graphs and bundle.generating_graphs:
            precision = bundle.precision if precision == "auto" else precision
            return Writer(prompter, engines.GraphEngine(bundle, precision, threads))
        from plmforge.inference.generation.on_torch import TorchEngine

        return Writer(prompter, TorchEngine(self.on_torch.network))

    def generate(self, prompts: Data, **options: Any) -> list[str]:
        """The continuation of each text or conversation. It is greedy unless asked otherwise.

        The options are those of `plmforge.generate`, from `max_new_tokens` to `max_length`.
        """
        found = self.writer.asked(options).generate(given_prompts(prompts, *self.reads))
        if not options.get("max_new_tokens") and (self.config.task or self.config.network.decoder):
            warn_of_cuts(sum(each.finish == "length" for each in found), len(found))
        return [each.text for each in found]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """One continuation, in pieces as they are made."""
        return self.writer.asked(options).stream(prompt)

    def log_likelihoods(
        self, prompts: Data, continuations: Sequence[str], **options: Any
    ) -> list[float]:
        """The log probability with which each prompt's continuation begins so."""
        writer, prompts = self.writer.asked(options), given_prompts(prompts, *self.reads)
        texts = [continuations] if isinstance(continuations, str) else list(continuations)
        if len(prompts) != len(texts):
            raise InputError(
                f"There are {len(prompts):,} prompts, and {len(texts):,} continuations."
            )
        sources, targets = (
            writer.prompter.sources(prompts),
            writer.prompter.targets(texts, whole=False),
        )
        given = writer.prompter.own.first is not None
        return [float(logs[given:].sum()) for logs in writer.log_chances(sources, targets)]

    @cached_property
    def task(self) -> Task:
        """A sentence encoder that has no task scores pairs by their cosine."""
        config, described = self.config, self.bundle.described
        if config.tasks:
            raise InputError(
                f"This model has the tasks {listing(config.tasks)}. Name one after its folder, as "
                f"in MODEL#{next(iter(config.tasks))}."
            )
        if config.generation:
            raise InputError(f"{described.name} generates text. Use `generate`.")
        if not (config.task or config.sentence_encoder):
            raise InputError(
                f"{described.name} has no head for a task. Give it one with "
                "`plmforge train DATA --model`, or use `embed`."
            )
        return task_for(config.task or TaskConfig(kind="embedding"), described)

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """The heads that read single texts or, if none does, those that read pairs."""
        tasks = {n: task_for(t, self.bundle.described) for n, t in self.config.tasks.items()}
        own = {
            n: t
            for n, t in tasks.items()
            if t.config.kind not in ("choice", "embedding", "extract")
        }
        single = {n: t for n, t in own.items() if not (t.config.columns and t.config.columns.pair)}
        return single or own

    @property
    def labels(self) -> list[str]:
        """The classes, the labels, or the types of entities."""
        return self.task.types if isinstance(self.task, Tagging) else list(self.task.config.labels)

    @property
    def reads(self) -> tuple[Columns | None, Kind]:
        """The columns that it was trained on, and the kind of task whose rows it takes."""
        if self.config.generation:
            task = self.config.task or TaskConfig(kind="lm")
            return task.columns, task.kind
        if self.fills_masks:
            return None, "classification"
        configs = [task.config for task in self.tasks.values() or [self.task]]
        config = max(configs, key=lambda each: each.per_token)
        return config.columns, config.kind

    @property
    def columns(self) -> Columns | None:
        """Those to embed. A model that matches one text with another embeds single ones."""
        task = self.config.task
        return task.columns if task and task.kind not in PAIRED else None

    @property
    def fills_masks(self) -> bool:
        return bool(self.config.network.words and not self.config.generation)

    def predict(self, texts: Data, *, top_k: int | None = None) -> list[Prediction]:
        """For a classifier, `{"label", "score"}` for each text. Both are `None` for an empty one.

        Each other task has its own keys. A model with several gives each under its name, and a
        masked-word model gives `{"filled", "masks"}`.
        """
        items = enumerate(given_texts(texts, *self.reads))
        return [prediction for _, prediction in self.predict_stream(items, top_k)]

    def predict_stream[Item](
        self, items: Iterable[tuple[Item, Text]], top_k: int | None
    ) -> Iterator[tuple[Item, Prediction]]:
        """Predict in order and in bounded memory. An item travels beside each text."""
        if top_k is not None and top_k < 1:
            raise InputError(f"--top-k is {top_k}. Give 1 or more.")
        if self.fills_masks:
            from plmforge.inference.fill_masks import fill_stream

            return fill_stream(self.bundle.described, self.on_torch, items, top_k)
        if self.config.generation and not top_k:
            return in_order(
                self.writer.asked({}), ((item, "\n".join(text)) for item, text in items)
            )
        if self.tasks:
            return overlapped(partial(self._answer_all, top_k=top_k), items)
        if top_k and not self.task.ranks_answers:
            raise InputError(f"--top-k does not apply to {self.task.config.kind}.")
        return overlapped(lambda texts: _worded(self.task, *self.answer(texts), top_k), items)

    def _answer_all(self, inputs: list[Text], top_k: int | None) -> list[Prediction]:
        """Every head reads the same pass of the encoder."""
        tasks, engine, found = self.tasks, self._answering, {}
        reader = max(tasks.values(), key=lambda task: task.config.per_token)
        texts = (encoded := reader.encode(self.bundle.described, inputs)).texts
        states = encode_tokens(engine, texts, "answer")
        means = np.add.reduceat(states, texts.token_edges[:-1]) / texts.lengths[:, None]
        pooled = merge_windows(means.astype(np.float32), texts, np.arange(len(texts)))
        for name, task in tasks.items():
            raw = engine.head(states if task.config.per_token else pooled, f"heads.{name}")
            most = top_k if task.ranks_answers else None
            found[name] = _worded(task, task.calibrated(raw), encoded, most)
        return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]

    def answer(self, inputs: Sequence[Text]) -> tuple[Scores, Encoded]:
        """The calibrated outputs, and what they were computed from."""
        encoded = self.task.encode(self.bundle.described, inputs)
        return self.calibrated(encoded.texts), encoded

    def scores(self, texts: Sequence[Text]) -> Scores:
        """Probabilities, or values, for each text or token that the encoder reads."""
        return self.task.scores(self.calibrated(self.bundle.described.tokenize(texts)))

    def calibrated(self, texts: Windows) -> Scores:
        per_token, rows = self.task.config.per_token, np.arange(len(texts))
        parts = runs(texts.sizes, MOST_TOKEN_VECTORS) if per_token else [slice(None)]
        raw = np.concatenate([self.outputs(texts, rows[part])[1] for part in parts])
        outputs, fallback = self.task.calibrated(raw), self.bundle.fallback
        if fallback and len(unsure := rows[self.task.sureness(outputs, texts) < fallback.sureness]):
            units = texts.text_tokens(unsure) if per_token else unsure
            outputs[units] = self._larger.calibrated(texts.select(unsure))
        return outputs

    def outputs(self, texts: Windows, rows: Ints) -> tuple[Vectors, Vectors]:
        """The vectors that the head reads, and its logits: for each text, or for each token."""
        network, engine = self.config.network, self._answering
        if network.pooling == "none":
            vectors = encode_tokens(engine, texts.select(rows), "answer")
        else:
            vectors = encode_texts(engine, texts, rows, "answer", network.pooling == "max")
        return vectors, engine.head(vectors) if network.head else vectors

    @overload
    def embed(
        self,
        texts: Data,
        *,
        pooling: Literal["first", "cls", "mean", "max", "sbert-wk"] | None = None,
    ) -> Vectors: ...
    @overload
    def embed(self, texts: Data, *, pooling: Literal["none"]) -> list[Vectors]: ...
    def embed(self, texts: Data, *, pooling: Any = None) -> Vectors | list[Vectors]:
        """`[texts, width]`, or with `pooling="none"` one `[tokens, width]` for each text."""
        vectors = list(self.embed_stream(given_texts(texts, self.columns), pooling))
        if pooling == "none":
            return vectors
        return np.array(vectors, np.float32).reshape(-1, self.config.network.encoder.width)

    def embed_stream(self, texts: Iterable[Text], pooling: Any) -> Iterator[Vectors]:
        pooling = "first" if pooling == "cls" else pooling or self.config.vector_pooling
        if pooling not in (known := [*get_args(Pooling), "sbert-wk"]):
            raise unknown("pooling", pooling, known)

        def embed(chunk: list[Text]) -> Iterable[Vectors]:
            windows = self.bundle.described.tokenize(chunk)
            if pooling == "none":
                states = encode_tokens(self._embedding, windows, "none")
                return np.split(states, np.cumsum(windows.sizes)[:-1])
            vectors = self.pooled(windows, pooling)
            return unit_length(vectors).astype(np.float32) if self.config.unit_vectors else vectors

        return (vector for _, vector in overlapped(embed, enumerate(texts)))

    def pooled(self, texts: Windows, pooling: str) -> Vectors:
        """One vector for each text, before any normalisation."""
        engine = self.on_torch if pooling == "sbert-wk" else self._embedding
        return encode_texts(engine, texts, np.arange(len(texts)), pooling, pooling == "max")


def _open_on_torch(bundle: Bundle, device: str, precision: str, threads: int) -> TorchEngine:
    from plmforge.inference.torch_engine import TorchEngine
    from plmforge.support.hardware import set_up

    return TorchEngine(bundle, set_up(device, precision, threads))


def worded(
    task: Task, found: list[Prediction], texts: Sequence[Text], top_k: int | None
) -> list[Prediction]:
    """An empty text gets no answer."""
    blank: Prediction = task.blank | ({"top_k": []} if top_k else {})
    return [own if any(text) else deepcopy(blank) for text, own in zip(texts, found, strict=True)]


def _worded(task: Task, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
    return worded(task, task.predictions(outputs, encoded, top_k), encoded.inputs, top_k)


def overlapped[Item, Result](
    work: Callable[[list[Text]], Iterable[Result]], items: Iterable[tuple[Item, Text]]
) -> Iterator[tuple[Item, Result]]:
    """Two chunks are in hand at once, so one is read and tokenised while the other computes."""
    chunks = in_chunks(items, CHUNK_ROWS, CHUNK_CHARACTERS)
    opening = list(islice(chunks, 2))
    if len(opening) < 2:
        for beside, texts in opening:
            yield from zip(beside, work(texts), strict=True)
        return
    with ThreadPoolExecutor(2) as pool:
        started = ((beside, pool.submit(work, texts)) for beside, texts in chain(opening, chunks))
        for current, _ in pairwise(chain(started, [None])):
            assert current
            yield from zip(current[0], current[1].result(), strict=True)

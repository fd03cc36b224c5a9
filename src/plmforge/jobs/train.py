"""`train`: from labelled text to a model folder."""

import math
import time as clock
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.folder import generates
from plmforge.checkpoints.model import Checkpoint
from plmforge.checkpoints.one_head import split_name
from plmforge.compression.budget import rows_needed
from plmforge.compression.settings import Compression
from plmforge.inference.model import Model
from plmforge.jobs.adapt import adapt, adaptation_recipe
from plmforge.jobs.compression_run import CompressionRun, check_method
from plmforge.jobs.fitting import Fitting
from plmforge.jobs.inputs import Names
from plmforge.jobs.int8_default import seconds_to_round, with_int8
from plmforge.jobs.new_task import read_encoder
from plmforge.jobs.refit import needs_refit, refit
from plmforge.jobs.reporting import Call
from plmforge.jobs.splits import Splits, make_splits
from plmforge.jobs.study import TooFewRows, unlabelled_texts
from plmforge.jobs.task_rows import TaskRows, read_tasks
from plmforge.jobs.writing import compress as writing
from plmforge.jobs.writing.feedback import train_by_feedback
from plmforge.jobs.writing.run import Stages
from plmforge.jobs.writing.train import train_writer
from plmforge.recipes.base_models import announce, check_vocabulary, choose_base_model
from plmforge.recipes.compression import method_name, resolve
from plmforge.recipes.fine_tuning import FineTuning, check_settings
from plmforge.recipes.transfer import Methods
from plmforge.support.atomic import NewFolder, PathLike
from plmforge.support.console import note, remembering, warn
from plmforge.support.errors import InputError
from plmforge.support.hardware import set_up
from plmforge.support.overrides import Overrides, given_settings, split_off
from plmforge.tasks.lexical import baseline_score
from plmforge.text.corpus.sources import Corpus, find_corpora, paths_of
from plmforge.text.tables import Data
from plmforge.text.task_columns import WRITING
from plmforge.text.windows import Text
from plmforge.training.settings import with_units

# Shares of --time: for training, if compression follows, and at most for making int8 weights.
TRAINING_SHARE, ROUNDING_SHARE = 0.5, 0.15
UNCOMPRESSED = "The model is saved without compression."
# Unlabelled characters to read: this many times the labelled ones, within these limits.
UNLABELLED_RATIO, FEWEST_UNLABELLED, MOST_UNLABELLED = 10, 200_000, 20_000_000


def train(
    data: Data,
    *,
    out: PathLike,
    model: PathLike | None = None,
    task: str | None = None,
    dev: Data = None,
    corpus: Data = None,
    compress: bool = False,
    max_drop: float | None = None,
    method: Names = None,
    text_column: Names = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    time_column: str | None = None,
    metric: str | None = None,
    class_weights: bool = False,
    min_precision: float | None = None,
    epochs: float | None = None,
    time: str | float | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    seed: int | None = None,
    set: Overrides = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Model:
    """Fine-tune a model, save it in `out` and return it. Its `report` holds the scores.

    What is not given is chosen from the data and the hardware. Repeating an interrupted call
    resumes it.
    """
    arguments, began = dict(locals()), clock.monotonic()
    methods = Methods.named(method)
    given = methods.settings | given_settings(
        set,
        metric=metric,
        class_weights=class_weights or None,
        min_precision=min_precision,
        epochs=epochs,
        time=time,
        lr=lr,
        batch_size=batch_size,
        max_length=max_length,
        seed=seed,
    )
    given, adapting = split_off(with_units(given), "adapt")
    given, compressing = split_off(given, "compress")
    given, own_options = split_off(given, "tasks")
    adapting, compressing, asked = (
        with_units(adapting),
        with_units(compressing),
        check_settings(given),
    )
    if corpus is None and (adapting or asked.pseudo_labels):
        needs = "Settings under adapt. need" if adapting else "pseudo-labels needs"
        raise InputError(f"{needs} a --corpus.")
    compress = compress or max_drop is not None or bool(methods.compression or compressing)
    shrinker_name = method_name(methods.compression)
    shrinking = _compression(shrinker_name, compressing, asked, max_drop) if compress else None
    hardware = set_up(device, precision, threads)
    adaptation_recipe(adapting, asked.time, asked.seed, hardware)  # Refuses bad settings at once.
    corpora = [] if corpus is None else find_corpora(corpus)
    options = {
        "task": task or methods.task,
        "dev": dev,
        "text_column": text_column,
        "pair_column": pair_column,
        "label_column": label_column,
        "group_column": group_column,
        "time_column": time_column,
        "generates": model and generates(model),
    }
    inputs = [dev, *paths_of(corpora), *(data if isinstance(data, list | tuple) else [data])]
    inputs += [item.partition("=")[2] or item for item in inputs if isinstance(item, str)]
    inputs += [model] if model and split_name(model)[1] else []  # Its other tasks would be lost.
    inputs += own_options.values()
    with NewFolder(out, overwrite=overwrite, inputs=inputs) as folder, remembering() as said:
        call = Call(train, arguments, said)
        read = read_tasks(data, options, own_options, asked)
        first = next(iter(read.values()))
        if first.examples.kind in WRITING or asked.prompted or asked.feedback:
            if corpora:
                raise InputError(
                    "Adapt a generating model first, with `plmforge pretrain --model`."
                )
            stages = Stages(hardware, folder.scratch, began + (asked.time or math.inf), overwrite)
            shrinker = (shrinker_name, shrinking, compressing) if shrinking else None
            bundle = _writer(read, model, asked, given, stages, shrinker)
            return _published(bundle, folder, call, methods, began, device, precision, threads)
        name, base = _base_model(model, read, asked)
        if shrinking:
            check_method(shrinker_name, shrinking, base, first.examples.kind, None)
            # A split gives up a quarter of the rows at most.
            spare = len(first.dev.texts) if first.dev else len(first.examples.texts) // 4
            if spare < rows_needed(shrinking.max_drop):
                warn(f"{TooFewRows(first.examples.name, spare, shrinking.max_drop)} {UNCOMPRESSED}")
                shrinking = None
        limit = asked.time and asked.time * (TRAINING_SHARE if shrinking else 1)
        deadline = began + (limit or math.inf)
        least, tasks = 2 * rows_needed(shrinking.max_drop) if shrinking else 0, dict[str, Splits]()
        for key, own in read.items():
            tasks[key] = make_splits(
                own.examples,
                own.dev,
                base,
                asked.but(metric=own.metric),
                task_given=own.task_given,
                least_dev=least,
                earlier=list(tasks.values()),
            )
        splits = next(iter(tasks.values()))
        rounding = seconds_to_round(base.config.network, hardware)
        if rounds := rounding < ROUNDING_SHARE * (limit or math.inf):
            deadline -= rounding
        else:
            note("--time is too short to make int8 weights, so the model will run in fp32.")
        adapted, unlabelled = None, _unlabelled(corpora, splits) if asked.pseudo_labels else []
        if corpora and (adapting or not asked.pseudo_labels):
            recipe = adaptation_recipe(adapting, limit, asked.seed, hardware)
            parts = list(tasks.values())
            adapted = adapt(
                base,
                corpora,
                parts,
                recipe,
                adapting,
                hardware,
                folder.scratch,
                overwrite=overwrite,
            )
        del base  # Each run reads it afresh, and frees it.
        baseline = _baseline(splits, asked)

        def fit(load: Any, stem: str, until: float) -> Checkpoint:
            keep_state = bool(adapted or shrinking)
            fitting = Fitting(
                load, asked, given, hardware, folder.scratch / stem, until, overwrite, keep_state
            )
            return fitting.fit(tasks, unlabelled)

        load = partial(read_encoder, name)
        finished = fit(load, "run", (clock.monotonic() + deadline) / 2 if adapted else deadline)
        if adapted:
            note("The same again, from the adapted model.")
            finished = adapted.judge(
                finished, fit(lambda: adapted.onto(load()), "adapted", deadline)
            )
        if dev is None and not shrinking and needs_refit(finished, splits, began, deadline):
            base = (
                adapted.onto(load())
                if adapted and finished.record["adaptation"]["kept"]
                else load()
            )
            finished = refit(finished, base, splits, hardware, folder.scratch, deadline)
        bundle = Bundle.of(finished)
        if rounds:
            bundle = with_int8(bundle, tasks, hardware)
        if shrinking:
            until = began + asked.time if asked.time else clock.monotonic() + shrinking.time
            run = CompressionRun(
                bundle, shrinker_name, shrinking, hardware, folder.scratch, until, overwrite
            )
            bundle = _compressed(run, splits, corpora)
        bundle.described.record["baseline"] = baseline
        return _published(bundle, folder, call, methods, began, device, precision, threads)


def _published(
    bundle: Bundle, folder: NewFolder, call: Call, methods: Methods, began: float, *hardware: Any
) -> Model:
    seconds = round(clock.monotonic() - began, 1)
    bundle.described.record |= {"methods": methods.transfer, "seconds": seconds}
    with folder.publish() as draft:
        call.write(bundle, draft)
    return Model(bundle, *hardware)


def _writer(
    read: Mapping[str, TaskRows],
    model: PathLike | None,
    asked: FineTuning,
    given: Mapping[str, Any],
    stages: Stages,
    shrinker: tuple[str, Compression, dict[str, Any]] | None,
) -> Bundle:
    if asked.feedback:
        if shrinker or asked.prompted or asked.scratch:
            raise InputError("rlhf combines only with lora.")
        return Bundle.of(train_by_feedback(read[""], model, asked, given, stages))
    if not shrinker:
        return train_writer(read, model, asked, given, stages, more_follows=False)[0]
    writing.check_method(shrinker[0], shrinker[2])
    bundle, *rows = train_writer(
        read, model, asked, given, stages.within(TRAINING_SHARE), more_follows=True
    )
    stages = (
        stages if asked.time else replace(stages, deadline=clock.monotonic() + shrinker[1].time)
    )
    try:
        return writing.compress_writer(bundle, rows[0], rows[1], *shrinker, stages)
    except TooFewRows as error:
        warn(f"{error} {UNCOMPRESSED}")
        return bundle


def _base_model(
    asked_for: PathLike | None, read: Mapping[str, TaskRows], asked: FineTuning
) -> tuple[PathLike, Checkpoint]:
    texts = [text for own in read.values() for text in own.examples.texts]
    use: str = "cloze" if asked.cloze else read[""].examples.kind if "" in read else ""
    use = "scored pairs" if use == "regression" and len(texts[0]) > 1 else use
    name, reason = (asked_for, "as asked") if asked_for else choose_base_model(texts, use)
    base = read_encoder(name)
    announce(base, name, reason)
    check_vocabulary(base.tokenizer, texts, str(name), asked.max_unknown)
    return name, base


def _unlabelled(corpora: list[Corpus], splits: Splits) -> list[Text]:
    labelled = sum(len(side) for row in splits.train for side in splits.texts[row])
    room = min(MOST_UNLABELLED, max(FEWEST_UNLABELLED, UNLABELLED_RATIO * labelled))
    held_out = [splits.texts[row] for row in splits.dev]
    if len(held_out[0]) > 1 or not (
        texts := unlabelled_texts(corpora, held_out, splits.columns.text, room)
    ):
        raise InputError("pseudo-labels needs single texts, and a --corpus that has new ones.")
    return texts


def _baseline(splits: Splits, asked: FineTuning) -> dict[str, float] | None:
    if not splits.classifies or asked.several:
        return None
    rows = splits.texts, splits.classes, splits.train, splits.dev
    return baseline_score(*rows, splits.metric, balanced=asked.class_weights, time_limit=asked.time)


def _compression(
    method: str, given: dict[str, Any], asked: FineTuning, max_drop: float | None
) -> Compression:
    if asked.several and not asked.several.refine:
        raise InputError("Compression takes one task. Train first, and then compress MODEL#NAME.")
    limit = asked.time and asked.time * (1 - TRAINING_SHARE)
    return resolve(method, given_settings(given, max_drop=max_drop, seed=asked.seed, time=limit))


def _compressed(run: CompressionRun, splits: Splits, corpora: list[Corpus]) -> Bundle:
    """With too few rows to judge by, the trained model is the result."""
    try:
        return run.run(splits.rows.select(splits.train), splits.rows.select(splits.dev), corpora)
    except TooFewRows as error:
        warn(f"{error} {UNCOMPRESSED}")
        return run.source

"""`train`: from labelled text to a model folder."""

import math
import time as clock
from typing import Any

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.folder import read_checkpoint, write_bundle
from plmforge.compression.budget import rows_needed
from plmforge.compression.settings import Compression
from plmforge.inference.model import Model
from plmforge.jobs.adapt import adapt, adaptation_recipe
from plmforge.jobs.compression_run import CompressionRun, check_method
from plmforge.jobs.fine_tune import FineTune
from plmforge.jobs.inputs import Names
from plmforge.jobs.int8_default import seconds_to_round, with_int8
from plmforge.jobs.refit import needs_refit, refit
from plmforge.jobs.splits import Splits, make_splits
from plmforge.jobs.study import TooFewRows
from plmforge.recipes.base_models import check_vocabulary, choose_base_model
from plmforge.recipes.compression import method_name, resolve
from plmforge.recipes.fine_tuning import FineTuning, check_settings
from plmforge.support.atomic import NewFolder, PathLike
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError, listing, unknown
from plmforge.support.hardware import set_up
from plmforge.support.overrides import Overrides, given_settings, split_off
from plmforge.tasks.baseline import baseline_score
from plmforge.tasks.metrics import metric_name
from plmforge.text.columns import Columns
from plmforge.text.corpus.sources import Corpus, find_corpora, paths_of
from plmforge.text.examples import Examples, read_examples
from plmforge.text.tables import Data
from plmforge.training.settings import with_units

# Shares of --time: for training, if compression follows, and at most for making int8 weights.
TRAINING_SHARE, ROUNDING_SHARE = 0.5, 0.15
UNCOMPRESSED = "The model is saved without compression."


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
    method: str | None = None,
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
    """Fine-tune a classifier, save it in `out` and return it. Its `report` holds the scores.

    What is not given is chosen from the data and the hardware. Repeating an interrupted call
    resumes it.
    """
    began = clock.monotonic()
    if task not in (None, "classification"):
        raise unknown("task", str(task), ["classification"])
    if dev is not None and (group_column or time_column):
        raise InputError("--dev replaces the split that --group-column and --time-column control.")
    given = given_settings(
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
    adapting, compressing = with_units(adapting), with_units(compressing)
    if "metric" in given:
        given["metric"] = metric_name(str(given["metric"]))
    if adapting and corpus is None:
        raise InputError("Settings under adapt. need a --corpus.")
    asked = check_settings(given)
    compress = compress or max_drop is not None or bool(method or compressing)
    method = method_name(method)
    shrinking = _compression(method, compressing, asked, max_drop) if compress else None
    hardware = set_up(device, precision, threads)
    adaptation_recipe(adapting, asked.time, asked.seed, hardware)  # Refuses bad settings at once.
    corpora = [] if corpus is None else find_corpora(corpus)
    columns = Columns.asked(text_column, pair_column, label=label_column)
    inputs = [dev, *paths_of(corpora), *(data if isinstance(data, list | tuple) else [data])]
    with NewFolder(out, overwrite=overwrite, inputs=inputs) as folder:
        examples = read_examples(data, columns.but(group=group_column, time=time_column))
        dev_examples = None if dev is None else read_examples(dev, columns, examples.columns)
        _describe(examples)
        name, reason = (model, "as asked") if model else choose_base_model(examples.texts)
        base = read_checkpoint(name)
        licence = f" (licence {base.origin.licence or 'not stated'})" if base.origin else ""
        note(f"Base model: {name}{licence}: {reason}.")
        check_vocabulary(base.tokenizer, examples.texts, str(name), asked.max_unknown)
        if shrinking:
            check_method(method, shrinking, base, None)
            # A split gives up a quarter of the rows at most.
            spare = len(dev_examples.texts) if dev_examples else len(examples.texts) // 4
            if spare < rows_needed(shrinking.max_drop):
                warn(f"{TooFewRows(examples.name, spare, shrinking.max_drop)} {UNCOMPRESSED}")
                shrinking = None
        limit = asked.time and asked.time * (TRAINING_SHARE if shrinking else 1)
        deadline = began + (limit or math.inf)
        least = 2 * rows_needed(shrinking.max_drop) if shrinking else 0
        splits = make_splits(
            examples, dev_examples, base, asked.seed, task_given=bool(task), least_dev=least
        )
        rounding = seconds_to_round(base.config.network, hardware)
        if rounds := rounding < ROUNDING_SHARE * (limit or math.inf):
            deadline -= rounding
        else:
            note("--time is too short to make int8 weights, so the model will run in fp32.")
        adapted = None
        if corpora:
            adapted = adapt(
                base,
                corpora,
                splits,
                adaptation_recipe(adapting, limit, asked.seed, hardware),
                adapting,
                hardware,
                folder.scratch,
                overwrite=overwrite,
            )
            base = read_checkpoint(name)
        run = FineTune(base, splits, asked, given, hardware)
        settings = run.settings
        baseline = baseline_score(
            splits.texts,
            splits.classes,
            splits.train,
            splits.dev,
            settings.metric,
            balanced=settings.class_weights,
            time_limit=settings.time,
        )
        first_deadline = (clock.monotonic() + deadline) / 2 if adapted else deadline
        store = folder.scratch / "run.safetensors"
        finished = run.run(
            store, first_deadline, overwrite=overwrite, keep_state=bool(adapted or shrinking)
        )
        del run  # The optimiser's memory is free before anything else is loaded.
        if adapted:
            note("The same again, from the adapted model.")
            run = FineTune(adapted.onto(read_checkpoint(name)), splits, asked, given, hardware)
            store = folder.scratch / "adapted.safetensors"
            finished = adapted.judge(
                finished, run.run(store, deadline, overwrite=overwrite, keep_state=bool(shrinking))
            )
            del run
        if dev is None and not shrinking and needs_refit(finished, splits, began, deadline):
            base = read_checkpoint(name)
            base = adapted.onto(base) if adapted and finished.record["adaptation"]["kept"] else base
            finished = refit(finished, base, splits, hardware, folder.scratch, deadline)
        bundle = Bundle.of(finished)
        if rounds:
            bundle = with_int8(bundle, splits, hardware)
        if shrinking:
            until = began + asked.time if asked.time else clock.monotonic() + shrinking.time
            shrinker = CompressionRun(
                bundle, method, shrinking, hardware, folder.scratch, until, overwrite
            )
            bundle = _compressed(shrinker, splits, examples, corpora)
        seconds = round(clock.monotonic() - began, 1)
        bundle.described.record |= {"baseline": baseline, "seconds": seconds}
        with folder.publish() as draft:
            write_bundle(bundle, draft)
    return Model(bundle, device, precision, threads)


def _compression(
    method: str, given: dict[str, Any], asked: FineTuning, max_drop: float | None
) -> Compression:
    limit = asked.time and asked.time * (1 - TRAINING_SHARE)
    return resolve(method, given_settings(given, max_drop=max_drop, seed=asked.seed, time=limit))


def _compressed(
    run: CompressionRun, splits: Splits, examples: Examples, corpora: list[Corpus]
) -> Bundle:
    """With too few rows to judge by, the trained model is the result."""
    train, dev = (
        Examples(
            examples.name,
            splits.columns,
            [splits.texts[row] for row in rows],
            [splits.labels[index] for index in splits.classes[rows]],
        )
        for rows in (splits.train, splits.dev)
    )
    try:
        return run.run(train, dev, corpora)
    except TooFewRows as error:
        warn(f"{error} {UNCOMPRESSED}")
        return run.source


def _describe(examples: Examples) -> None:
    columns = examples.columns
    pair = f", paired with {columns.pair!r}" if columns.pair else ""
    note(
        f"Task: classification of {len(examples.texts):,} rows. Text: {listing(columns.text)}"
        f"{pair}. Label: {columns.label!r}."
    )

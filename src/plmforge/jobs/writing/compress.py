"""`compress` for a model that writes: int8, and a student in int8, judged on held-out rows."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plmforge.checkpoints.bundle import Bundle
from plmforge.compression import int8_rows, writers
from plmforge.compression.settings import Compression
from plmforge.inference.generation.writer import Writer
from plmforge.inference.model import Model
from plmforge.jobs.study import TooFewRows
from plmforge.jobs.writing import scores
from plmforge.jobs.writing.rows import Paired, pairs_of, spread
from plmforge.jobs.writing.run import Stages, fit, prepared
from plmforge.jobs.writing.train import TEXT_WINDOW
from plmforge.objectives.writing import Pair
from plmforge.recipes.compression import DEFAULT_METHOD, FOR_WRITERS
from plmforge.recipes.fine_tuning import check_settings, for_writing
from plmforge.reports.judged import Judged, judge_writing
from plmforge.support.console import note
from plmforge.support.errors import InputError, listing
from plmforge.tasks.calibration import Z
from plmforge.tasks.prompts import Prompter
from plmforge.text.examples import Examples

STUDENTS = {
    DEFAULT_METHOD: writers.halved,
    "distilgpt2": writers.halved,
    "kngpt2": writers.factored,
}
JUDGED_ROWS, JUDGED_TOKENS, TIMED_TOKENS = 400, 8000, 32
FEWEST_ROWS, TRAINING_SHARE = 20, 0.7
LOOP_SETTINGS = "lr", "epochs", "batch_size", "seed"


def check_method(method: str, given: Mapping[str, Any]) -> None:
    if method not in (known := [DEFAULT_METHOD, "quantization", *FOR_WRITERS]):
        raise InputError(
            f"{method} is for encoders. A model that generates takes {listing(known)}."
        )
    if others := given.keys() - {*LOOP_SETTINGS, "max_drop", "metric", "time"}:
        raise InputError(f"{listing(sorted(others))} does not apply to a model that generates.")


def compress_writer(
    source: Bundle,
    train: Examples,
    dev: Examples,
    method: str,
    settings: Compression,
    given: Mapping[str, Any],
    stages: Stages,
) -> Bundle:
    if not source.generating_graphs:
        raise InputError(f"{source.described.name} runs only on torch, which has no int8.")
    metric = scores.metric_name(settings.metric or ("chrf" if train.columns.label else None))
    if metric and not train.columns.label:
        raise InputError("Plain text is scored by its perplexity alone.")
    prompter = Prompter.of(source.described)
    prompter = prompter if train.columns.label else replace(prompter, cut=TEXT_WINDOW)
    paired = Paired.of(prompter, train, dev)
    if len(paired.dev) < FEWEST_ROWS:
        raise TooFewRows(dev.name, len(paired.dev), settings.max_drop, FEWEST_ROWS)
    exact = replace(source, floats=dict(source.arrays("fp32")), int8={}, graphs={})
    bundles = {"source": exact, "int8": int8_rows.quantised(exact, paired.training).compact()}
    if method in STUDENTS and not (
        method == DEFAULT_METHOD and len(source.described.config.network.writer.layers) < 2
    ):
        student = _student(exact, paired, method, given, stages.within(TRAINING_SHARE))
        bundles["student, int8"] = int8_rows.quantised(student, paired.training).compact()

    dev = dev.select(np.array(spread(range(len(dev.texts)), JUDGED_ROWS)))
    pairs = pairs_of(prompter, dev)
    if not metric:
        enough = round(JUDGED_TOKENS / np.mean([len(pair.target) for pair in pairs]))
        pairs = spread(pairs, max(FEWEST_ROWS, enough))
    candidates, judged = list[dict[str, Any]](), dict[str, Judged]()
    for name, bundle in bundles.items():
        note(f"Scoring: {name}.")
        writer = Model(bundle, "cpu", "auto", stages.hardware.threads).writer
        if metric:
            own = judged[name] = judge_writing(dev, metric, None, scores.outputs(writer, pairs))
            score, losses = own.score, -100 * np.array([row.merit for row in own.verdicts])
        else:
            sums, counts = scores.row_losses(writer, pairs)
            judged[name] = judge_writing(dev, None, (sums, counts), [])
            score, losses = float(np.exp(sums.sum() / counts.sum())), 100 * sums / counts.mean()
        if not candidates:
            reference, reference_losses = score, losses
        drop = 100 * (reference - score if metric else score / reference - 1)
        error = float((losses - reference_losses).std() / np.sqrt(max(1, len(losses) - 1)))
        candidates.append(
            {
                "name": name,
                "score": score,
                "drop": drop,
                "high": drop + Z * error,
                "tokens_per_second": _speed(writer, pairs[:4]),
                "bytes": bundle.size,
            }
        )
    # Each does less work than the one before it.
    best = [each for each in candidates if each["high"] <= settings.max_drop][-1]
    for each in candidates:
        each["chosen"] = each is best
    result = source if best is candidates[0] else bundles[best["name"]]
    report = {
        "method": method,
        "metric": metric or "perplexity",
        "max_drop": settings.max_drop,
        "rows": len(pairs),
        "candidates": candidates,
    }
    record = source.described.record | {
        "compression": report,
        "metrics": {report["metric"]: best["score"]},
    }
    record |= {"base_model": source.described.origin and source.described.origin.model_dump()}
    result.described = replace(
        result.described, record=record | {"rows": {"train": len(train.texts), "dev": len(pairs)}}
    )
    result.described.judged = {"": judged[best["name"]]}
    return result


def _speed(writer: Writer, pairs: Sequence[Pair]) -> float:
    writer = writer.asked(dict.fromkeys(["min_new_tokens", "max_new_tokens"], TIMED_TOKENS))
    began, found = time.perf_counter(), writer.continued([[*pair.source] for pair in pairs])
    return sum(len(each.tokens) for each in found) / (time.perf_counter() - began)


def _student(
    source: Bundle, paired: Paired, method: str, given: Mapping[str, Any], stages: Stages
) -> Bundle:
    teacher = source.checkpoint()
    start, depths = STUDENTS[method](teacher)
    given = {key: value for key, value in given.items() if key in LOOP_SETTINGS}
    tokens = sum(len(pair.source) + len(pair.target) for pair in paired.training)
    asked = check_settings({"pace": 2, **given})
    settings = for_writing(
        asked, given, start.config.network, len(paired.train), tokens, stages.hardware.pass_tokens
    )
    settings = settings if "epochs" in given else settings.but(epochs=3 * settings.epochs)
    guide = stages.open(teacher).requires_grad_(False)
    guide.compute_in(stages.hardware.dtype)
    # DistilGPT2 matches the last states alone, and KnGPT2 those of every layer.
    matched = dict(list(enumerate(depths, 1))[0 if method == "kngpt2" else -1 :])
    network = prepared(stages.open(start, 0), settings)
    objective = writers.Distilling(
        network, paired.pairs, taught_share=0.7, guide=guide, depths=matched
    )
    return Bundle.of(fit(stages, "student", start, objective, paired, settings))

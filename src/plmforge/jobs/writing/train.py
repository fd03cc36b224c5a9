"""`train` for the tasks `seq2seq` and `lm`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.checkpoints.model import Checkpoint
from plmforge.checkpoints.seen_rows import remember_rows
from plmforge.compression import int8_rows
from plmforge.inference.generation.writer import Writer
from plmforge.inference.model import Model
from plmforge.jobs.task_rows import TaskRows
from plmforge.jobs.writing import scores, starts
from plmforge.jobs.writing.masked_teacher import read_teacher, trained_teacher
from plmforge.jobs.writing.prompted import adopt_wording, worded_rows
from plmforge.jobs.writing.rows import Paired, pairs_of, split, spread
from plmforge.jobs.writing.run import Stages, fit, prepared
from plmforge.objectives.writing import Writing
from plmforge.recipes.base_models import announce, choose_writer
from plmforge.recipes.fine_tuning import FineTuning, for_writing
from plmforge.support.atomic import PathLike
from plmforge.support.console import note
from plmforge.support.errors import InputError
from plmforge.tasks import written
from plmforge.tasks.prompts import Prompter
from plmforge.text.examples import Examples

TEXT_WINDOW, REPORTED_ROWS, CHECKED_TOKENS = 256, 200, 1000
# Of --time, for the scores at the end.
CLOSING_SHARE = 0.15
# The rise in loss for which a new model still gets int8 weights: 1% of its perplexity.
MOST_ROUNDING_LOSS = 0.01


def base_for(model: PathLike | None, rows: Examples, kind: str) -> Checkpoint:
    texts = [
        (*text, *map(str, own[:1] if isinstance(own, list) else ()))
        for text, own in zip(rows.texts, rows.labels, strict=True)
    ]
    name, reason = (model, "as asked") if model else choose_writer(texts, kind)
    base = read_checkpoint(name)
    announce(base, name, reason)
    return base


def train_writer(
    read: Mapping[str, TaskRows],
    model: PathLike | None,
    asked: FineTuning,
    given: Mapping[str, Any],
    stages: Stages,
    *,
    more_follows: bool,
) -> tuple[Bundle, Examples, Examples]:
    """The model, and the rows that it was trained on and scored on."""
    first, metric = next(iter(read.values())).examples, scores.metric_name(asked.metric)
    if asked.scratch and model:
        raise InputError("This method trains from scratch, so it takes no --model.")
    if asked.prompted and asked.max_length:
        raise InputError("A cut would fall on the prompts' own words. Use --set window=N instead.")
    if asked.masked_teacher and not asked.scratch:
        raise InputError("A masked teacher needs a new student: use --method c-mlm.")
    base = (
        None
        if asked.scratch
        else base_for(model, first, "seq2seq" if asked.prompted else first.kind)
    )
    parts = {name: split(own.examples, own.dev, base, asked.seed) for name, own in read.items()}
    remembered = [[text for part in parts.values() for text in part[side].texts] for side in (0, 1)]
    prompts: dict[str, list[str]] = {}
    if asked.prompted:
        parts = {
            name: worded_rows(name, part, base, asked, stages, prompts)
            for name, part in parts.items()
        }
    train, dev = (reduce(add, side) for side in zip(*parts.values(), strict=True))
    if metric and not train.columns.label:
        raise InputError("Plain text is scored by its perplexity alone.")
    lender = read_teacher(asked, train) if asked.masked_teacher else None
    start, new_rows = starts.for_rows(
        base or starts.from_scratch(train, asked, lender), train, asked
    )
    del base
    prompter = Prompter.of(start)
    cut = prompter.cut if train.columns.label else asked.max_length or asked.window or TEXT_WINDOW
    paired = Paired.of(replace(prompter, cut=cut), train, dev)
    tokens = sum(len(pair.source) + len(pair.target) for pair in paired.training)
    settings = for_writing(
        asked, given, start.config.network, len(paired.train), tokens, stages.hardware.pass_tokens
    )
    settings = settings.but(
        learn_tokens=new_rows if asked.learn_tokens is None else asked.learn_tokens, metric=metric
    )
    if train.columns.label:
        limit = scores.token_limit(paired.pairs)
        own = prompter.own.but(search=prompter.own.search.but(max_new_tokens=limit))
        start.config = start.config.but(generation=own)
    stages = stages.within(1 - CLOSING_SHARE)
    teacher = trained_teacher(lender, paired, settings, stages.within(0.3)) if lender else None
    network = prepared(stages.open(start, settings.dropout), settings)
    objective = Writing(network, paired.pairs, settings.label_smoothing, teacher)
    shown = dev.select(np.array(spread(range(len(dev.texts)), REPORTED_ROWS)))
    judge = partial(_score, shown, metric) if metric else None
    result = fit(stages, "run", start, objective, paired, settings, judge, keep_state=more_follows)
    del network, objective
    result.private = remember_rows(start, *remembered)
    bundle = with_int8(Bundle.of(result), paired, stages)
    writer = Model(bundle, str(stages.hardware.device), "auto", stages.hardware.threads).writer
    writer.prompter = replace(writer.prompter, cut=cut)
    judged = bundle.described.judged[""] = scores.judged(writer, shown, metric)[0]
    bundle.described.record |= {
        "task": train.kind,
        "metric": metric or "loss",
        "rows": {"train": len(train.texts), "dev": len(shown.texts)},
        "metrics": judged.metrics,
        "prompts": prompts,
    }
    if (
        [*prompts] == [""]
        and len(first.texts[0]) == 1
        and not (more_follows or "{}" in prompts[""][0])
    ):
        adopt_wording(bundle.described, prompts[""][0], first.columns)
    elif prompts:
        note("Give the model its prompts in those words. `prompts` in training.json lists them.")
    return bundle, train, dev


def _score(rows: Examples, metric: str, writer: Writer) -> float:
    outputs = scores.outputs(writer, pairs_of(writer.prompter, rows))
    return written.metrics(outputs, rows.labels)[metric]


def with_int8(bundle: Bundle, paired: Paired, stages: Stages) -> Bundle:
    """If rounding leaves its loss as it is."""
    if not bundle.generating_graphs:
        return bundle
    rounded = int8_rows.quantised(bundle, paired.training)
    dev = [paired.pairs[row] for row in paired.dev]
    mean = np.mean([len(pair.target) + len(pair.source) / 4 for pair in dev])
    sample = spread(dev, max(1, round(CHECKED_TOKENS / mean)))
    models = (Model(each, "cpu", "auto", stages.hardware.threads) for each in (bundle, rounded))
    exact, rough = (scores.mean_loss(model.writer, sample) for model in models)
    if rough - exact <= MOST_ROUNDING_LOSS:
        return rounded
    note(
        f"int8 would raise this model's perplexity by {rough - exact:.1%}, so it will run in fp32."
    )
    return bundle

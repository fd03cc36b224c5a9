"""`evaluate`: a model's scores on labelled data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plmforge.checkpoints.seen_rows import was_trained_on
from plmforge.inference.model import Model
from plmforge.jobs.inputs import Names
from plmforge.jobs.load import load
from plmforge.reports.command import command_line
from plmforge.reports.judged import Judged, answered, judge
from plmforge.reports.uncertainty import compare
from plmforge.support.atomic import PathLike, free_file, new_file
from plmforge.support.console import note, remembering, warn
from plmforge.support.errors import InputError, listing
from plmforge.tasks.kinds import task_for
from plmforge.tasks.lexical import with_candidates
from plmforge.text.cells import class_ids, find_classes
from plmforge.text.columns import Columns
from plmforge.text.examples import Examples, label_names, read_examples
from plmforge.text.tables import Data, is_path
from plmforge.text.task_columns import WRITING
from plmforge.text.writers import Output, output_format, write_rows

NEEDS_LABELS = "--against and --errors need rows that have labels or targets."


def evaluate(
    model: PathLike,
    data: Data,
    *,
    text_column: Names = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    max_length: int | None = None,
    num_beams: int | None = None,
    metric: str | None = None,
    against: PathLike | None = None,
    errors: PathLike | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Return `{"task", "count", "metrics"}`, and `per_label` if rows can have several labels.

    A label that the model lacks counts as a mistake.
    On plain text, for a language model or a masked-word model, `count` is of tokens.
    `against` adds a comparison with another model. `errors` and `report` name files to write.
    """
    arguments = dict(locals())
    _check_outputs(report, errors, data, overwrite)
    opened = partial(
        load, max_length=max_length, device=device, precision=precision, threads=threads
    )
    loaded, old = opened(model), opened(against) if against else None
    asked = Columns.asked(text_column, pair_column, label=label_column)
    scoring = _Scoring(data, asked, num_beams, each_row=bool(against or errors or report))
    with remembering() as said:
        judged, record = None, dict[str, Any]()
        if loaded.fills_masks and not (label_column or num_beams):
            from plmforge.jobs.score_corpus import score_corpus

            if against or errors:
                raise InputError(NEEDS_LABELS)
            result, noise = score_corpus(loaded, data, text_column)
            record = {"noise": noise, "tokens": {"dev": result["count"]}}
        else:
            rows = scoring.read(loaded)
            if (against or errors) and rows.kind in WRITING and not rows.columns.label:
                raise InputError(NEEDS_LABELS)
            if errors and rows.kind == "extract":
                raise InputError(
                    "--errors does not apply to extract, which has no measure of doubt."
                )
            old_rows = scoring.rows_for(old, loaded, rows) if old else None
            judged, result = scoring.score(loaded, rows, metric, "the model")
            if old and old_rows:
                theirs, _ = scoring.score(old, old_rows, judged.metric, "the old model")
                result["against"] = {"model": str(against)} | compare(judged, theirs)
    if judged and (errors or report):
        judged = judged.knowing(was_trained_on(loaded.bundle.private, judged.rows.texts).tolist())
    if errors and judged:
        _write_errors(judged, errors, overwrite)
    if report:
        from plmforge.reports.page import Report

        heading = "evaluate", Path(model).resolve().name, command_line(evaluate, arguments)
        page = Report(
            *heading, said, record | result, {"": judged} if judged else {}, result.get("against")
        )
        with new_file(report, overwrite=overwrite) as draft:
            page.write(draft)
        note(f"Wrote {report}.")
    return result


def _check_outputs(
    report: PathLike | None, errors: PathLike | None, data: Data, overwrite: bool
) -> None:
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report is {report}. Give it a name that ends in .html.")
    if errors:
        output_format(errors)
    paths = filter(is_path, data if isinstance(data, list | tuple) else [data])
    inputs = {Path(path).expanduser().resolve() for path in paths}
    for path in filter(None, (report, errors)):
        if free_file(path, overwrite=True) in inputs:
            raise InputError(f"{path} is the data itself. Choose another name.")
        free_file(path, overwrite=overwrite)


@dataclass(frozen=True)
class _Scoring:
    data: Data
    asked: Columns
    num_beams: int | None
    each_row: bool

    def read(self, model: Model) -> Examples:
        if model.config.generation or self.num_beams:
            from plmforge.jobs.writing.scores import read_for

            return read_for(model, self.data, self.asked)
        config = model.task.config
        rows = read_examples(self.data, self.asked, config.columns, config.kind)
        return with_candidates(rows) if config.kind == "rerank" else rows

    def rows_for(self, old: Model, new: Model, rows: Examples) -> Examples:
        """The same rows and labels. An old model that learnt from other columns reads those."""
        ours, theirs = (
            "generation" if m.config.generation else m.task.config.kind for m in (new, old)
        )
        if ours != theirs:
            raise InputError(f"The model does {ours}, and the one for --against does {theirs}.")
        own, read = old.reads[0], rows.columns
        if self.asked.text or not own or (own.text, own.pair) == (read.text, read.pair):
            return rows
        asked = self.asked.but(label=read.label)
        found = _Scoring(self.data, asked, self.num_beams, self.each_row).read(old)
        if (found.places, found.labels) != (rows.places, rows.labels):
            raise InputError(
                "The two models read different rows. Name the text with --text-column."
            )
        return found

    def score(
        self, model: Model, rows: Examples, metric: str | None, who: str
    ) -> tuple[Judged, dict[str, Any]]:
        count, trained_by = len(rows.texts), model.report.get("metric")
        if seen := np.count_nonzero(was_trained_on(model.bundle.private, rows.texts)):
            warn(f"{rows.name}: {who} was trained on the text of {seen:,} of {count:,} rows.")
        if model.config.generation or self.num_beams:
            from plmforge.jobs.writing import scores

            if metric and rows.columns.label and not scores.metric_name(metric):
                raise InputError(
                    f"Targets are compared by chrf, bleu, rouge or exact_match, not {metric}."
                )
            writer = model.writer.asked({"num_beams": self.num_beams})
            judged, count = scores.judged(writer, rows, scores.metric_name(metric) or trained_by)
        else:
            _check_labels(rows, model.labels, who)
            task = task_for(model.task.config, model.bundle.described, rows)
            usual = (
                trained_by if trained_by in task.metrics_to_choose else task.metrics_to_choose[0]
            )
            name = task.metric_name(metric or usual)
            judged = judge(task, rows, answered(model, task, rows), name, each_row=self.each_row)
        result = {"task": rows.kind, "count": count, "metrics": judged.metrics}
        several = judged.per_label and rows.kind != "classification"
        return judged, result | ({"per_label": judged.per_label} if several else {})


def _check_labels(rows: Examples, known: Sequence[str], who: str) -> None:
    if not known:
        return
    used = label_names(rows)
    classes = find_classes(used, known)
    if strangers := np.count_nonzero(class_ids(used, classes) >= len(known)):
        unit = "rows have labels" if rows.kind == "classification" else "labels are ones"
        finding = (
            f"{rows.name}: {strangers:,} of {len(used):,} {unit} that {who} lacks: "
            f"{listing(classes[len(known) :], 5)}."
        )
        if strangers == len(used):
            raise InputError(f"{finding} Its own are {listing(known, 5)}.")
        warn(f"{finding} They count as mistakes.")


def _write_errors(judged: Judged, path: PathLike, overwrite: bool) -> None:
    found = judged.suspects()
    columns = [*judged.quoted(0), "suggested", "doubt"]
    write_rows(Output(columns, found, found), path, overwrite=overwrite)
    note(f"Wrote {len(found):,} likely label errors to {path}, the likeliest first.")

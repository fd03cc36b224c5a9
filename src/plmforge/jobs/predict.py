"""`predict`: an answer for each row of a table."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from plmforge.checkpoints.model import TaskConfig
from plmforge.inference import untrained
from plmforge.inference.model import Model, overlapped
from plmforge.inference.uncertain import check_picking, pick
from plmforge.jobs.inputs import Names, choose_input, counted
from plmforge.jobs.load import load
from plmforge.support.atomic import PathLike
from plmforge.support.errors import InputError
from plmforge.tasks.task import Prediction
from plmforge.text.columns import Columns
from plmforge.text.examples import PLAIN, open_texts, read_examples, texts_of
from plmforge.text.readers.source import Row
from plmforge.text.tables import Data, Table
from plmforge.text.writers import Output, write_rows

FLAT_FORMATS = {".csv", ".tsv", ".xlsx"}
MOST_CHOICES = 26
SPAN = {"start": 0, "end": 1}
EXAMPLES: dict[str, Prediction] = {
    "classification": {"label": "", "score": 0.5},
    "multilabel": {"labels": [""], "scores": [0.5]},
    "regression": {"label": 0.5},
    "ner": {"entities": [SPAN | {"text": "", "label": "", "score": 0.5}]},
    "qa": {"answer": "", **SPAN, "score": 0.5},
    "choice": {"label": 0, "choice": "", "score": 0.5},
    "extract": {"summary": "", "sentences": [0]},
    "lm": {"output": "", "finish": "end"},
}


def predict(
    model: PathLike,
    data: Data = None,
    *,
    text: Names = None,
    text_pair: Names = None,
    text_column: Names = None,
    pair_column: str | None = None,
    top_k: int | None = None,
    uncertain: int | None = None,
    labels: Names = None,
    template: str | None = None,
    examples: Data = None,
    keyphrases: int | None = None,
    max_length: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> list[Row] | None:
    """Return the input's rows in order, each with the answer to the model's task.

    `labels` chooses among those names, and `keyphrases` finds that many, without any training.
    `uncertain` keeps only that many varied rows, those that are best to label next.
    With `out`, a file or `-`, stream them there in bounded memory and return nothing.
    """
    data = choose_input(data, text, text_pair)
    loaded = load(model, max_length=max_length, device=device, precision=precision, threads=threads)
    if (labels and keyphrases is not None) or ((template or examples is not None) and not labels):
        raise InputError("--template and --examples go with --labels, and --keyphrases with none.")
    if uncertain is not None:
        if labels or keyphrases is not None:
            raise InputError("--uncertain goes with a trained model's own task.")
        check_picking(loaded, uncertain)
    trained, kind = (None, PLAIN) if labels or keyphrases is not None else loaded.reads
    stream: Callable[[Any], Iterator[Any]] = partial(loaded.predict_stream, top_k=top_k)
    names = [n.strip() for n in (labels.split(",") if isinstance(labels, str) else labels or ())]
    if labels:
        stream = partial(
            overlapped, untrained.zero_shot(loaded, names, template, top_k, _shots(examples))
        )
    elif keyphrases is not None:
        stream = partial(overlapped, untrained.keyphrases(loaded, keyphrases))
    stream([])  # Refuses a bad `top_k` before the input is read.
    table, columns = open_texts(data, Columns.asked(text_column, pair_column), trained, kind)
    example = _example(loaded, top_k, names, bool(keyphrases))
    texts = texts_of(table, columns, kind)
    if uncertain is not None:
        picks = pick(loaded, counted(texts, table.count, "Predicting"), uncertain, top_k)
        return answer_rows(table, picks, example, out, overwrite, counts=False)
    return answer_rows(table, stream(texts), example, out, overwrite)


def _shots(data: Data) -> list[tuple[str, str]]:
    if data is None:
        return []
    rows = read_examples(data, Columns())
    return [(" ".join(text), label) for text, label in zip(rows.texts, rows.labels, strict=True)]


def answer_rows(
    table: Table,
    answers: Iterator[tuple[tuple[int, Row], Prediction]],
    example: Prediction,
    out: PathLike | None,
    overwrite: bool,
    *,
    counts: bool = True,
) -> list[Row] | None:
    """Each row of the table, joined with its answer."""
    flat = out is not None and bool(FLAT_FORMATS & set(Path(str(out).lower()).suffixes[-2:]))
    shaped = _flattened if flat else dict
    added = shaped(example)
    renamed = _input_names(table.columns, set(added))

    def joined(row: Row, prediction: Prediction) -> Row:
        return {renamed[column]: cell for column, cell in row.items()} | prediction

    def rows() -> Iterator[Row]:
        for (_, row), prediction in (
            counted(answers, table.count, "Predicting") if counts else answers
        ):
            yield joined(row, shaped(prediction))

    if out is None:
        return list(rows())
    preview = (joined(row, added) for _, row in table)
    write_rows(Output([*renamed.values(), *added], rows(), preview), out, overwrite=overwrite)
    return None


def _example(model: Model, top_k: int | None, labels: Sequence[str], phrases: bool) -> Prediction:
    """A prediction with every key, and every type of value, that the real ones will have."""

    def of(task: TaskConfig) -> Prediction:
        own = EXAMPLES.get(task.kind, {"score": 0.5})
        if not (top_k and task.kind in ("classification", "multilabel", "choice")):
            return own
        top = own if task.kind == "choice" else EXAMPLES["classification"]
        return own | {"top_k": [top] * min(top_k, len(task.labels) or MOST_CHOICES)}

    if phrases:
        return {"keyphrases": [{"text": "", "score": 0.5}]}
    if labels:
        return of(TaskConfig(labels=tuple(labels)))
    if model.config.generation:
        return EXAMPLES["lm"]
    if model.fills_masks:
        return model.predict(["[MASK]"], top_k=top_k)[0]
    return {name: of(task.config) for name, task in model.tasks.items()} or of(model.task.config)


def _flattened(prediction: Prediction) -> Prediction:
    """A spreadsheet gets `label_1`, `score_1` and so on, in place of a list."""
    flat: Prediction = {}
    for key, value in prediction.items():
        if isinstance(value, dict):  # One of several tasks.
            flat |= {f"{key}_{name}": own for name, own in _flattened(value).items()}
        elif key != "top_k":
            flat[key] = value
    for rank, choice in enumerate(prediction.get("top_k", ()), start=1):
        flat |= {f"{key}_{rank}": value for key, value in choice.items()}
    return flat


def _input_names(columns: list[str], added: set[str]) -> dict[str, str]:
    """Each input column's name in the output: `label` becomes `input_label`."""
    names, taken = {}, added | set(columns)
    for column in columns:
        name = column
        while column in added and name in taken:
            name = f"input_{name}"
        names[column] = name
        taken.add(name)
    return names

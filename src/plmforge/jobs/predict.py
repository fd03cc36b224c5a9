"""`predict`: a label for each row of a table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from plmforge.inference.model import Model
from plmforge.jobs.inputs import Names, choose_input, counted
from plmforge.jobs.load import load
from plmforge.support.atomic import PathLike
from plmforge.tasks.predictions import Prediction, decide
from plmforge.text.columns import Columns
from plmforge.text.examples import open_texts, texts_of
from plmforge.text.readers.source import Row
from plmforge.text.tables import Data
from plmforge.text.writers import Output, write_rows

FLAT_FORMATS = {".csv", ".tsv", ".xlsx"}


def predict(
    model: PathLike,
    data: Data = None,
    *,
    text: Names = None,
    text_pair: Names = None,
    text_column: Names = None,
    pair_column: str | None = None,
    top_k: int | None = None,
    max_length: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> list[Row] | None:
    """Return the input's rows in order, each with a `label` and a `score`, or its masks filled.

    With `out`, a file or `-`, stream them there in bounded memory and return nothing.
    """
    data = choose_input(data, text, text_pair)
    loaded = load(model, max_length=max_length, device=device, precision=precision, threads=threads)
    blank = _example(loaded, top_k)
    table, columns = open_texts(data, Columns.asked(text_column, pair_column), loaded.columns)
    flat = out is not None and bool(FLAT_FORMATS & set(Path(str(out).lower()).suffixes[-2:]))
    shaped = _flattened if flat else dict
    added = shaped(blank)
    names = _input_names(table.columns, set(added))

    def joined(row: Row, prediction: Prediction) -> Row:
        return {names[column]: cell for column, cell in row.items()} | prediction

    def rows() -> Iterator[Row]:
        predictions = loaded.predict_stream(texts_of(table, columns), top_k)
        for (_, row), prediction in counted(predictions, table.count, "Predicting"):
            yield joined(row, shaped(prediction))

    if out is None:
        return list(rows())
    preview = (joined(row, added) for _, row in table)
    write_rows(Output([*names.values(), *added], rows(), preview), out, overwrite=overwrite)
    return None


def _example(model: Model, top_k: int | None) -> Prediction:
    """A prediction with every key that the real ones will have."""
    if model.fills_masks:
        return model.predict(["[MASK]"], top_k=top_k)[0]
    model.predict([], top_k=top_k)  # Refuses a bad `top_k` before the input is read.
    return decide(np.ones((1, len(model.labels))), model.task.but(threshold=None), top_k)[0]


def _flattened(prediction: Prediction) -> Prediction:
    """A spreadsheet gets `label_1`, `score_1` and so on, in place of a list."""
    flat = {key: value for key, value in prediction.items() if key != "top_k"}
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

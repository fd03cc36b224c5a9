"""The scores of a model that writes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from plmforge.inference.generation.writer import CHUNK_ROWS, Writer
from plmforge.inference.model import Model
from plmforge.jobs.writing.rows import is_plain_text, pairs_of, read_written
from plmforge.reports.judged import Judged, judge_writing
from plmforge.support.console import progress
from plmforge.support.errors import unknown
from plmforge.tasks import written
from plmforge.tasks.task import Scores
from plmforge.text.columns import Columns, name_key
from plmforge.text.examples import Examples
from plmforge.text.tables import Data

if TYPE_CHECKING:
    from plmforge.objectives.writing import Pair


def metric_name(spelling: str | None) -> str | None:
    """`None` stands for the loss."""
    names = {name_key(name): name for name in written.METRICS} | {"rouge_l": "rougeL"}
    if not spelling or (key := name_key(spelling)) in ("loss", "perplexity"):
        return None
    if key not in names:
        raise unknown("metric of written text", spelling, [*written.METRICS, "perplexity"])
    return names[key]


def row_losses(writer: Writer, pairs: Sequence[Pair]) -> tuple[Scores, Scores]:
    """Each target's summed loss, and its tokens."""
    logs = writer.log_chances([[*p.source] for p in pairs], [[*p.target] for p in pairs])
    return np.array([-own.sum() for own in logs]), np.array([*map(len, logs)], float)


def mean_loss(writer: Writer, pairs: Sequence[Pair]) -> float:
    sums, counts = row_losses(writer, pairs)
    return float(sums.sum() / counts.sum())


def token_limit(pairs: Sequence[Pair]) -> int:
    """It leaves room for the longest right answer, so that none is cut short."""
    return max(len(pair.target) for pair in pairs) * 3 // 2 + 8


def outputs(writer: Writer, pairs: Sequence[Pair]) -> list[str]:
    limit = max(writer.search.max_new_tokens or 0, token_limit(pairs))
    roomy = writer.asked({"max_new_tokens": limit})
    found = []
    with progress("Generating") as show:
        for start in range(0, len(pairs), CHUNK_ROWS):
            found += roomy.continued([[*pair.source] for pair in pairs[start : start + CHUNK_ROWS]])
            show(len(found) / len(pairs))
    return [each.text for each in found]


def judged(writer: Writer, rows: Examples, metric: str | None) -> tuple[Judged, int]:
    """With the number of rows or, for plain text, of tokens."""
    pairs = pairs_of(writer.prompter, rows)
    losses, labelled = row_losses(writer, pairs), bool(rows.columns.label)
    found = judge_writing(rows, metric, losses, outputs(writer, pairs) if labelled else [])
    return found, len(pairs) if labelled else int(losses[1].sum())


def read_for(model: Model, data: Data, asked: Columns) -> Examples:
    trained, kind = model.reads
    if not model.config.task:
        kind = "lm" if model.config.network.encoder.causal else "seq2seq"
    return read_written(
        data, asked, trained, "lm" if is_plain_text(data) and not asked.label else kind
    )

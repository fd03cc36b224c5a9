"""How near written texts are to the right ones. Each score is at most 1."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from statistics import fmean
from typing import Any

import numpy as np

from plmforge.tasks.extraction import grams
from plmforge.tasks.reading import overlap_f1

METRICS = "chrf", "bleu", "rouge1", "rouge2", "rougeL", "exact_match"

References = Sequence[Sequence[str]]


def _scorers(references: References) -> tuple[dict[str, Any], list[list[str]]]:
    from sacrebleu.metrics import BLEU, CHRF

    # Chinese and Japanese have no spaces, so their BLEU counts characters.
    sample = "".join(own[0] for own in references[:100])
    unspaced = sum("\u3040" <= c <= "\u9fff" for c in sample) > len(sample) / 2
    scorers = {"chrf": CHRF(), "bleu": BLEU(force=True, tokenize="char" if unspaced else "13a")}
    return scorers, [list(stream) for stream in zip_longest(*references)]


def resampler(
    outputs: Sequence[str], references: References, metric: str
) -> Callable[[Any], float]:
    """chrF or BLEU of any rows, from their counts. sacrebleu's own tests resample them so."""
    scorers, streams = _scorers(references)
    scorer = scorers[metric]
    counts = cache(lambda: np.array(scorer._extract_corpus_statistics(outputs, streams)))
    return lambda rows: scorer._compute_score_from_stats(counts()[rows].sum(0).tolist()).score / 100


def metrics(outputs: Sequence[str], references: References) -> dict[str, float]:
    scorers, streams = _scorers(references)
    found = {
        name: each.corpus_score(outputs, streams).score / 100 for name, each in scorers.items()
    }
    rows = map(_row, outputs, references, strict=True)
    return found | dict(zip(METRICS[2:], map(fmean, zip(*rows, strict=True)), strict=True))


def row_scores(outputs: Sequence[str], references: References, metric: str) -> list[float]:
    """Each row's own score, from which a difference between two models gets its error."""
    if metric in METRICS[2:]:
        return [
            row[METRICS.index(metric) - 2] for row in map(_row, outputs, references, strict=True)
        ]
    from sacrebleu import sentence_bleu, sentence_chrf

    score = sentence_bleu if metric == "bleu" else sentence_chrf
    return [score(*row).score / 100 for row in zip(outputs, references, strict=True)]


def _row(output: str, references: Sequence[str]) -> list[float]:
    """ROUGE is the F1 without stemming, each kind against the reference that suits it best."""
    rouge = [max(overlap_f1(grams(output, n), grams(r, n)) for r in references) for n in (1, 2)]
    longest = max(_subsequence_f1(grams(output, 1), grams(r, 1)) for r in references)
    return [*rouge, longest, float(output.strip() in map(str.strip, references))]


def _subsequence_f1(ours: Sequence[object], theirs: Sequence[object]) -> float:
    """By the longest common subsequence, with a row of its table in the bits of one number."""
    places: dict[object, int] = {}
    for place, word in enumerate(theirs):
        places[word] = places.get(word, 0) | 1 << place
    row = ones = (1 << len(theirs)) - 1
    for word in ours:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & ones
    return 2 * (len(theirs) - row.bit_count()) / max(1, len(ours) + len(theirs))

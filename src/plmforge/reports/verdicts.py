"""Each row's answer beside its label, in words and numbers that mean the same for every task."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plmforge.tasks.embedding import Retrieval
from plmforge.tasks.multilabel import Multilabel
from plmforge.tasks.task import Encoded, Scores, Tallies, Task, sigmoid, softmax
from plmforge.text.cells import label_key

NOTHING = "(none)"
# A relevant document that the search ranks this low is in full doubt.
HOPELESS_RANK = 200


class Verdict(NamedTuple):
    label: str
    answer: str
    merit: float
    """Higher is better. If the answer is simply right or wrong, it is 1 or 0."""
    doubt: float | None = None
    """From 0 to 1: how surely the model contradicts the label."""
    sureness: float | None = None
    """The answer's probability, if that is calibrated."""
    rival: str | None = None
    """What the other rows suggest, where the model only repeats the label that it was taught."""


def verdicts(
    task: Task, outputs: Scores, encoded: Encoded, labels: Sequence[Any], tallies: Tallies
) -> Iterator[Verdict]:
    """`labels` are as the reader gives them."""
    kind = task.config.kind
    if kind == "classification":
        yield from _classes(task.config.labels, softmax(outputs), labels, tallies[:, 0])
        return
    found = task.predictions(outputs, encoded, 2**31 if kind == "choice" else None)
    chances = task.chances(outputs) if isinstance(task, Multilabel) else outputs
    for row, (own, true, text) in enumerate(zip(found, labels, encoded.inputs, strict=True)):
        tally = tallies[row].tolist() if kind not in ("multilabel", "ner") else []
        match kind:
            case "multilabel":
                assert isinstance(task, Multilabel)
                gap = np.abs(task.flags([true])[0, :-1] - chances[row]).max()
                yield _sets(true, own["labels"], float(gap))
            case "ner":
                marked = {(a, b, label_key(name)): f"{text[0][a:b]}: {name}" for a, b, name in true}
                given = {(e["start"], e["end"], label_key(e["label"])): e for e in own["entities"]}
                surest = max(
                    (e["score"] for key, e in given.items() if key not in marked), default=0
                )
                answer = _joined([f"{e['text']}: {e['label']}" for e in given.values()])
                merit = _overlap({*marked}, {*given})
                yield Verdict(_joined([*marked.values()]), answer, merit, _doubt(surest))
            case "qa":
                label = text[1][slice(*true[0])] if true else NOTHING
                doubt = _doubt(own["score"] or 0) * (not tally[0])
                yield Verdict(label, own["answer"] or NOTHING, tally[0], doubt)
            case "choice":
                chance = next(each["score"] for each in own["top_k"] if each["label"] == true)
                yield Verdict(text[2 + true], own["choice"], tally[0], own["score"] - chance)
            case "rerank":
                relevant = float(sigmoid(np.array(own["score"])))
                gap = abs((true > 0) - relevant)
                yield Verdict(f"{true:g}", f"{relevant:.2f}", -gap, _doubt(gap))
            case "embedding" if isinstance(task, Retrieval):
                _, rank, gain = tally
                doubt = min(1, rank / HOPELESS_RANK) * (gain > 0)
                yield Verdict(
                    "a match" if true else "no match",
                    f"rank {rank + 1:.0f}",
                    gain / (rank + 1),
                    doubt,
                )
            case "extract":
                yield Verdict(true[0], own["summary"], tally[0])
            case _:  # Its merit and its doubt depend on the other rows.
                yield Verdict(f"{true:g}", f"{tally[0]:.4g}", 0)


def _classes(
    names: Sequence[str], chances: Scores, labels: Sequence[str], truths: Scores
) -> Iterator[Verdict]:
    """The doubt is the normalised margin of Northcutt et al. (2021)."""
    for own, label, true in zip(chances, labels, truths.astype(int).tolist(), strict=True):
        best, known = int(own.argmax()), true < len(names)
        doubt = float(own[best] - (own[true] if known else 0))
        label = names[true] if known else label
        yield Verdict(label, names[best], float(best == true), doubt, float(own[best]))


def _sets(true: Sequence[str], given: Sequence[str], gap: float) -> Verdict:
    merit = _overlap({*map(label_key, true)}, {*map(label_key, given)})
    return Verdict(_joined(sorted(true)), _joined(sorted(given)), merit, _doubt(gap) * (merit < 1))


def _joined(items: Sequence[str]) -> str:
    return "; ".join(items) or NOTHING


def _overlap(true: set[Any], given: set[Any]) -> float:
    return 2 * len(true & given) / (len(true) + len(given)) if true or given else 1.0


def _doubt(chance: float) -> float:
    """The lead of what contradicts the label over all else."""
    return max(0.0, 2 * chance - 1)

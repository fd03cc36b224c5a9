"""Synthetic rows for each task, which a tiny random model can learn in seconds."""

import random

from tests.helpers import FILLER, TOPICS, make_rows, sentence

FOOD, SPORT = TOPICS["food"], TOPICS["sport"]


def _tagged(rng):
    """Food words are entities, and so are pairs of a sport word and `ticket`."""
    words, tags = [], []
    for _ in range(rng.randint(4, 40)):
        if (draw := rng.random()) < 0.15:
            words, tags = [*words, rng.choice(FOOD)], [*tags, "B-FOOD"]
        elif draw < 0.25:
            words, tags = [*words, rng.choice(SPORT), "ticket"], [*tags, "B-GAME", "I-GAME"]
        else:
            words, tags = [*words, rng.choice(FILLER)], [*tags, "O"]
    return {"tokens": words, "tags": tags}


def _multilabel(rng):
    labels = rng.sample(list(TOPICS), rng.randint(1, 2))
    words = [rng.choice(TOPICS[label]) for label in labels for _ in range(3)]
    return {"text": f"{sentence(rng, 4)} {' '.join(words)}", "labels": labels}


def _regression(rng):
    count = rng.randint(0, 8)
    words = rng.choices(FOOD, k=count) + rng.choices(FILLER, k=9 - count)
    return {"text": " ".join(rng.sample(words, 9)), "label": 100 + 10 * count + rng.random()}


def _qa(rng):
    answer = rng.choice([*FOOD, ""])
    before, after = sentence(rng, rng.randint(2, 9)), sentence(rng, rng.randint(2, 9))
    answers = [{"text": answer, "answer_start": len(before) + 1}] if answer else []
    return {"question": "was good", "context": f"{before} {answer} {after}", "answers": answers}


def _choice(rng):
    choices, label = rng.sample(FILLER, rng.randint(1, 3)), rng.randint(0, 1)
    choices.insert(label, rng.choice(FOOD))
    return {"context": sentence(rng, 6), "question": "was good", "choices": choices, "label": label}


def _embedding(rng):
    """A query and its document share a topic, and no word."""
    first, *others = TOPICS[rng.choice(list(TOPICS))]
    return {
        "query": f"{first} {first} {sentence(rng, 4)}",
        "positive": f"{' '.join(others)} {sentence(rng, 4)}",
    }


def _rerank(rng):
    relevant = rng.random() < 0.3
    document = f"{rng.choice(FOOD if relevant else SPORT)} {sentence(rng, 5)}"
    return {"query": f"good {rng.choice(FILLER)}", "document": document, "label": int(relevant)}


def _extract(rng):
    sentences = [f"Paris {sentence(rng, 3)}." for _ in range(3)]
    sentences.insert(2, summary := f"Paris {' '.join(rng.sample(FOOD, 3))}.")
    return {"text": " ".join(sentences), "summary": summary}


MAKERS = {
    "multilabel": _multilabel,
    "regression": _regression,
    "ner": _tagged,
    "qa": _qa,
    "choice": _choice,
    "embedding": _embedding,
    "rerank": _rerank,
    "extract": _extract,
}


def task_rows(kind, count, seed=0):
    rng = random.Random(seed)
    if kind == "classification":
        return make_rows(count, seed=seed)
    rows = [MAKERS[kind](rng) for _ in range(count)]
    return [row | {"query": f"{row['query']} {seed}"} for row in rows] if kind == "rerank" else rows

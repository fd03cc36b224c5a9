"""sentence-transformers' trainer, with the loss that its manual gives for each kind of data."""

import tempfile
import time
from collections.abc import Callable

import numpy as np

from benchmarks import task_scores
from benchmarks.harness import Result
from benchmarks.sets import load

Embed = Callable[[list[str]], np.ndarray]


def embedding_units(embed: Embed, task: str, rows: list[dict], corpus: list[str]) -> np.ndarray:
    """`embed` gives vectors of unit length."""
    if task == "embedding":
        first, second = (embed([row[key] for row in rows]) for key in ("text", "text_pair"))
        return task_scores.units(task, rows, (first * second).sum(1))
    scores = embed(list(dict.fromkeys(row["query"] for row in rows))) @ embed(corpus).T
    best = [[corpus[index] for index in row] for row in (-scores).argsort(1)[:, :10]]
    return task_scores.units(task, rows, best)


def corpus_of(folder: str, task: str) -> list[str]:
    return [row["text"] for row in load(folder, "corpus")] if task == "retrieval" else []


def accuracy(folder: str, task: str, model: str, search: bool = False, **run) -> Result:
    import sentence_transformers as library
    import torch
    from datasets import Dataset
    from sentence_transformers import losses

    from benchmarks.sides.task_peers import KeepBest, set_seed, set_up, settings

    set_up()
    start = time.perf_counter()
    set_seed(run["seed"])
    train, dev = load(folder, "train"), load(folder, "dev")
    encoder = library.SentenceTransformer(
        model, device=run["device"], model_kwargs={"dtype": torch.float32}
    )
    ranks = task == "retrieval"
    loss = (losses.MultipleNegativesRankingLoss if ranks else losses.CoSENTLoss)(encoder)

    def embed(texts: list[str]) -> np.ndarray:
        with torch.autocast(run["device"], torch.bfloat16, enabled=run["precision"] == "bf16"):
            return encoder.encode(texts, normalize_embeddings=True)

    def on_dev() -> float:
        """Like the product, it ranks the dev split's own documents."""
        known = list(dict.fromkeys(row.get("positive") for row in dev))
        return task_scores.score(task, embedding_units(embed, task, dev, known))

    keep = KeepBest(encoder, on_dev, not search)
    with tempfile.TemporaryDirectory() as out:
        arguments = library.SentenceTransformerTrainingArguments(
            **settings(out, **run), batch_sampler="no_duplicates" if ranks else "batch_sampler"
        )
        library.SentenceTransformerTrainer(
            encoder, arguments, Dataset.from_list(train), loss=loss, callbacks=[keep]
        ).train()
    seconds = time.perf_counter() - start
    if search:
        return {"dev": keep.best}
    encoder.load_state_dict(keep.weights)
    units = embedding_units(embed, task, load(folder, "test"), corpus_of(folder, task))
    return {"seconds": seconds, "dev": keep.best, "units": units.tolist()}

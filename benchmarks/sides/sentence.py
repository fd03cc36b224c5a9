"""Peers on sentence-transformers: frozen embeddings with logistic regression, and SetFit."""

import tempfile
import time

from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import Result
from benchmarks.sets import Row, hits, load


def _inputs(rows: list[Row]) -> list[str]:
    return [row["text"] for row in rows]


def frozen(folder: str, model: str) -> Result:
    """The penalty is the best of three on dev. A pair is `[u, v, |u - v|, u × v]`."""
    import numpy as np

    def features(rows: list[Row]) -> np.ndarray:
        u = encoder.encode(_inputs(rows), batch_size=64)
        if "text_pair" not in rows[0]:
            return u
        v = encoder.encode([row["text_pair"] for row in rows], batch_size=64)
        return np.hstack([u, v, abs(u - v), u * v])

    start = time.perf_counter()
    encoder = SentenceTransformer(model, device="cpu")
    train, dev, test = (load(folder, split) for split in ("train", "dev", "test"))
    x, y = features(train), [row["label"] for row in train]
    dev_x, dev_y = features(dev), [row["label"] for row in dev]
    fits = (LogisticRegression(C=c, max_iter=300).fit(x, y) for c in (1, 10, 100))
    best = max(fits, key=lambda fit: fit.score(dev_x, dev_y))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "hits": hits(list(best.predict(features(test))), test)}


def setfit(folder: str, model: str, seed: int, lr: float, iterations: int) -> Result:
    """`iterations` is the number of positive and of negative pairs for each example."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    start = time.perf_counter()
    classifier = SetFitModel.from_pretrained(model, device="cpu")
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(
            output_dir=out,
            num_iterations=iterations,
            body_learning_rate=lr,
            batch_size=32,
            seed=seed,
            report_to="none",
            save_strategy="no",
            show_progress_bar=False,
        )
        rows = Dataset.from_list(load(folder, "train"))
        Trainer(model=classifier, args=arguments, train_dataset=rows).train()
    seconds = time.perf_counter() - start
    dev, test = load(folder, "dev"), load(folder, "test")
    dev_hits, test_hits = (hits(list(classifier.predict(_inputs(r))), r) for r in (dev, test))
    return {"seconds": seconds, "hits": test_hits, "dev_accuracy": dev_hits.count("1") / len(dev)}

"""What TF-IDF does for the tasks: a baseline, hard negatives, and clusters of labels."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plmforge.nn.layout import Ints
from plmforge.tasks.classification import class_score
from plmforge.tasks.task import Scores, log_softmax, softmax
from plmforge.text.examples import Examples
from plmforge.text.windows import Text

MAX_ROWS = 50_000
MAX_SECONDS, SHARE_OF_TIME = 15, 0.1
# A fixed estimate of cost, in characters × classes a second, keeps the result repeatable.
SVM_RATE, CLASSES_AS_COSTLY_AS_READING = 6e7, 30
MAX_WEIGHTS = 50_000_000
CANDIDATES, QUERIES_AT_ONCE, MOST_POSTINGS = 20, 256, 2000
CLUSTER_FEATURES = 20_000
FOLDS, FEWEST_CLASS_ROWS, MOST_MERITS = 5, 10, 2**21
# The merit of a class that has no rows to learn from.
UNSEEN = -1e3


def baseline_score(
    texts: Sequence[Text],
    classes: Ints,
    train: Ints,
    dev: Ints,
    metric: str,
    *,
    balanced: bool,
    time_limit: float | None,
) -> dict[str, float]:
    """It learns from all rows, or from as many as take seconds and a small part of the limit."""
    allowed = min(MAX_SECONDS, SHARE_OF_TIME * (time_limit or np.inf))
    rows = _affordable(texts, classes, train, allowed)
    predicted = _fitted(texts, classes, rows, balanced=balanced)(dev).argmax(1)
    return {"rows": len(rows), metric: class_score(metric, classes[dev], predicted)}


def _affordable(texts: Sequence[Text], classes: Ints, train: Ints, allowed: float) -> Ints:
    rows = np.random.default_rng(0).permutation(train)[:MAX_ROWS]
    characters = np.cumsum([sum(map(len, texts[row])) for row in rows])
    seconds = characters * (CLASSES_AS_COSTLY_AS_READING + classes.max()) / SVM_RATE
    return np.sort(rows[: max(2, int(np.searchsorted(seconds, allowed)))])


def _fitted(
    texts: Sequence[Text], classes: Ints, train: Ints, *, balanced: bool
) -> Callable[[Ints], Scores]:
    """Gives the merit of each class for some rows."""
    from sklearn.svm import LinearSVC

    present = np.unique(classes[train])
    vectorizer = _vectorizer(ngram_range=(1, 2), max_features=MAX_WEIGHTS // len(present))
    model = LinearSVC(class_weight="balanced" if balanced else None, tol=1e-2, random_state=0)
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore"):  # About convergence, and rare classes.
            model.fit(
                vectorizer.fit_transform(" ".join(texts[row]) for row in train), classes[train]
            )

    def merits(rows: Ints) -> Scores:
        found, own = np.full((len(rows), classes.max() + 1), UNSEEN), np.zeros((len(rows), 1))
        if len(present) > 1:
            own = model.decision_function(
                vectorizer.transform(" ".join(texts[row]) for row in rows)
            )
        found[:, present] = np.c_[-own, own] if own.ndim == 1 else own
        return found

    return merits


def second_opinions(texts: Sequence[Text], classes: Ints) -> tuple[Ints, Scores]:
    """Each row's class according to the other rows, and its lead in probability over the label.

    Classes count equally, so that texts which tell nothing put no rare class in doubt.
    """
    best, leads, counts = classes.copy(), np.zeros(len(classes)), np.bincount(classes)
    rows = np.random.default_rng(0).permutation(
        np.flatnonzero(counts[classes] >= FEWEST_CLASS_ROWS)
    )
    if len(np.unique(classes[rows])) < 2:
        return best, leads
    for fold in (rows[start::FOLDS] for start in range(FOLDS)):
        train = _affordable(texts, classes, np.setdiff1d(rows, fold), MAX_SECONDS / 2)
        merits, known = (
            _fitted(texts, classes, train, balanced=True),
            np.isin(classes[fold], classes[train]),
        )
        fold, scale = fold[known], 0.0
        for start in range(0, len(fold), step := max(1, MOST_MERITS // len(counts))):
            own = merits(part := fold[start : start + step])
            labelled = np.arange(len(part)), classes[part]
            if not scale:  # The fold's first rows calibrate it.
                scales, weights = np.geomspace(0.05, 20, 24), 1 / counts[classes[part]]
                scale = max(scales, key=lambda s: log_softmax(s * own)[labelled] @ weights)
            chances = softmax(scale * own)
            best[part], leads[part] = own.argmax(1), chances.max(1) - chances[labelled]
    return best, leads


def _vectorizer(**options: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    # A word is a run of letters, or one character of a script without spaces, or one symbol.
    word = r"[\u0e00-\u0eff\u3040-\u9fff]|[\w\u0300-\u0dff]+|\S"
    return TfidfVectorizer(token_pattern=word, sublinear_tf=True, **options)


def with_candidates(examples: Examples) -> Examples:
    """One row for each query and document. Queries without negatives get TF-IDF's first finds."""
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    first: dict[str, int] = {}
    given = zip(examples.texts, examples.places, strict=True)
    places = {(query, other): place for (query, *others), place in given for other in others}
    for row, (query, document, *negatives) in enumerate(examples.texts):
        rows[query] = dict.fromkeys(filter(None, negatives), 0.0) | rows[query]
        rows[query][document] = examples.labels[row]
        first.setdefault(query, row)
    judged = len({gain for own in rows.values() for gain in own.values()}) > 1
    if examples.documents or not judged:
        documents = [*dict.fromkeys([*examples.documents, *(d for r in rows.values() for d in r)])]
        # Without the commonest words, a query's work does not grow with the collection.
        vectorizer, queries = _vectorizer(max_df=MOST_POSTINGS), list(rows)
        index = vectorizer.fit_transform(documents).T.tocsr()
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            part = queries[start : start + QUERIES_AT_ONCE]
            for query, found in zip(part, vectorizer.transform(part) @ index, strict=True):
                best = found.indices[np.lexsort((found.indices, -found.data))[:CANDIDATES]]
                rows[query] = {documents[place]: 0.0 for place in best} | rows[query]
    pairs = [(query, document) for query, own in rows.items() for document in own]
    return replace(
        examples,
        texts=list(pairs),
        labels=[rows[query][document] for query, document in pairs],
        groups=[examples.groups[first[query]] for query, _ in pairs],
        times=[examples.times[first[query]] for query, _ in pairs],
        places=[places.get(pair, (examples.name, 0)) for pair in pairs],
        columns=examples.columns.but(more=()),
        documents=[],
    )


def label_clusters(texts: Sequence[Text], flags: Any, count: int, seed: int) -> tuple[int, ...]:
    """k-means on each label's mean text. `flags` is `[texts, labels]`."""
    from scipy.sparse import csr_matrix
    from sklearn.cluster import KMeans
    from sklearn.preprocessing import normalize

    rows = _vectorizer(max_features=CLUSTER_FEATURES).fit_transform(map(" ".join, texts))
    means = normalize(csr_matrix(flags).T.astype(np.float32) @ rows)
    found = KMeans(min(count, flags.shape[1]), random_state=seed % 2**32).fit_predict(means)
    return tuple(np.unique(found, return_inverse=True)[1].tolist())

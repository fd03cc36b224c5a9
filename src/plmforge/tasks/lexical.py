"""What TF-IDF does for the tasks: a baseline, hard negatives, and clusters of labels."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plmforge.nn.layout import Ints
from plmforge.tasks.classification import class_score
from plmforge.text.examples import Examples
from plmforge.text.windows import Text

MAX_ROWS = 50_000
MAX_SECONDS, SHARE_OF_TIME = 15, 0.1
# A fixed estimate of cost, in characters × classes a second, keeps the result repeatable.
SVM_RATE, CLASSES_AS_COSTLY_AS_READING = 6e7, 30
MAX_WEIGHTS = 50_000_000
CANDIDATES, QUERIES_AT_ONCE, MOST_POSTINGS = 20, 256, 2000
CLUSTER_FEATURES = 20_000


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
    rows = np.random.default_rng(0).permutation(train)[:MAX_ROWS]
    characters = np.cumsum([sum(map(len, texts[row])) for row in rows])
    seconds = characters * (CLASSES_AS_COSTLY_AS_READING + classes.max()) / SVM_RATE
    allowed = min(MAX_SECONDS, SHARE_OF_TIME * (time_limit or np.inf))
    rows = np.sort(rows[: max(2, int(np.searchsorted(seconds, allowed)))])
    predicted = _predictions(texts, classes, rows, dev, balanced=balanced)
    return {"rows": len(rows), metric: class_score(metric, classes[dev], predicted)}


def _predictions(
    texts: Sequence[Text], classes: Ints, train: Ints, dev: Ints, *, balanced: bool
) -> Ints:
    from sklearn.svm import LinearSVC

    present = np.unique(classes[train])
    if len(present) == 1:
        return np.repeat(present, len(dev))
    vectorizer = _vectorizer(ngram_range=(1, 2), max_features=MAX_WEIGHTS // len(present))
    known, new = ([" ".join(texts[row]) for row in rows] for rows in (train, dev))
    model = LinearSVC(class_weight="balanced" if balanced else None, tol=1e-2, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # About convergence, and about rare classes.
        model.fit(vectorizer.fit_transform(known), classes[train])
    return np.asarray(model.predict(vectorizer.transform(new)))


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

"""TF-IDF with a linear SVM: the score that a fine-tuned model has to beat."""

import warnings
from collections.abc import Sequence

import numpy as np

from plmforge.nn.layout import Ints
from plmforge.tasks.metrics import score
from plmforge.text.windows import Text

MAX_ROWS = 50_000
MAX_SECONDS, SHARE_OF_TIME = 15, 0.1
# A fixed estimate of cost, in characters × classes a second, keeps the result repeatable.
SVM_RATE, CLASSES_AS_COSTLY_AS_READING = 6e7, 30
MAX_WEIGHTS = 50_000_000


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
    return {"rows": len(rows), metric: score(metric, classes[dev], predicted)}


def _predictions(
    texts: Sequence[Text], classes: Ints, train: Ints, dev: Ints, *, balanced: bool
) -> Ints:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    present = np.unique(classes[train])
    if len(present) == 1:
        return np.repeat(present, len(dev))
    # A word is a run of letters, or one character of a script without spaces, or one symbol.
    vectorizer = TfidfVectorizer(
        token_pattern=r"[\u0e00-\u0eff\u3040-\u9fff]|[\w\u0300-\u0dff]+|\S",
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=MAX_WEIGHTS // len(present),
    )
    known, new = ([" ".join(texts[row]) for row in rows] for rows in (train, dev))
    model = LinearSVC(class_weight="balanced" if balanced else None, tol=1e-2, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # About convergence, and about rare classes.
        model.fit(vectorizer.fit_transform(known), classes[train])
    return np.asarray(model.predict(vectorizer.transform(new)))

"""TF-IDF with a linear SVM: the score that a fine-tuned model has to beat."""

import warnings
from collections.abc import Sequence

import numpy as np

from plmforge.nn.layout import Ints
from plmforge.tasks.metrics import score
from plmforge.text.windows import Text

MAX_ROWS = 50_000
MAX_CHARACTERS = 20_000_000
MAX_WEIGHTS = 50_000_000


def baseline_score(
    texts: Sequence[Text], classes: Ints, train: Ints, dev: Ints, metric: str, *, balanced: bool
) -> dict[str, float]:
    rows = _affordable(texts, train)
    predicted = _predictions(texts, classes, rows, dev, balanced=balanced)
    return {"rows": len(rows), metric: score(metric, classes[dev], predicted)}


def _affordable(texts: Sequence[Text], rows: Ints) -> Ints:
    """All rows, or a random part of a set so large that the baseline would take minutes."""
    chosen = np.random.default_rng(0).permutation(rows)[:MAX_ROWS]
    characters = np.cumsum([sum(map(len, texts[row])) for row in chosen])
    return np.sort(chosen[: max(2, int(np.searchsorted(characters, MAX_CHARACTERS)))])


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

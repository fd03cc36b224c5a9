"""Each metric against its reference, on random answers."""

import numpy as np
import pytest
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics

from benchmarks.task_scores import squad_words, word_f1
from plmforge.checkpoints.model import TaskConfig
from plmforge.tasks.embedding import Retrieval
from plmforge.tasks.extraction import oracle, rouge
from plmforge.tasks.multilabel import Multilabel
from plmforge.tasks.reading import answer_scores
from plmforge.tasks.scoring import Regression, Reranking
from plmforge.tasks.tagging import Tagging, tag_names
from plmforge.text.tags import character_spans, parse_tag
from tests.helpers import open_network

seeded = pytest.mark.parametrize("seed", range(8))


@seeded
def test_entities(seed, base):
    rng, names = np.random.default_rng(seed), tag_names(["A", "B", "C"])
    task = Tagging(TaskConfig(kind="ner", labels=names, lenient=True))
    true = [rng.choice(names, rng.integers(1, 9)).tolist() for _ in range(30)]
    given = [
        [tag if rng.random() < 0.7 else str(rng.choice(names)) for tag in tags] for tags in true
    ]
    encoded = task.encode(open_network(base)[0], [(" ".join("a" * len(tags)),) for tags in true])
    outputs = np.eye(7)[[names.index(tag) for tags in given for tag in ("O", *tags, "O")]]
    spans = [character_spans("a" * len(tags), [*map(parse_tag, tags)]) for tags in true]
    tallies = task.tallies(outputs, encoded, spans)
    report = seqeval.classification_report(true, given, output_dict=True, zero_division=0)
    rows = task.per_label(tallies) | {"micro avg": task.metrics(tallies)}
    for name, ours in rows.items():
        theirs = [report[name][key] for key in ("precision", "recall", "f1-score")]
        assert [ours[key] for key in ("precision", "recall", "f1")] == pytest.approx(theirs)
    assert task.metrics(tallies)["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])


@seeded
def test_multilabel(seed):
    rng = np.random.default_rng(seed)
    true = rng.random((200, 5)) < np.linspace(0.05, 0.5, 5)
    raw, truths = (
        rng.normal(size=true.shape) + 2 * true - 2,
        [[*np.array([*"abcde"])[t]] for t in true],
    )
    task = Multilabel(TaskConfig(kind="multilabel", labels=tuple("abcde")))
    ours = task.metrics(task.tallies(raw, None, truths))
    for mean in "micro", "macro":
        assert ours[f"{mean}_f1"] == pytest.approx(metrics.f1_score(true, raw > 0, average=mean))
    assert ours["exact_match"] == pytest.approx(metrics.accuracy_score(true, raw > 0))
    tuned = Multilabel(task.tuned(raw, None, truths, "micro_f1"))
    best = max(metrics.f1_score(true.ravel(), raw.ravel() > t) for t in np.linspace(-3, 2, 20))
    assert tuned.score(tuned.tallies(raw, None, truths), "micro_f1") >= best - 1e-9


@seeded
def test_regression(seed):
    true, ours = np.random.default_rng(seed).integers(8, size=(2, 40)).astype(float)
    found = Regression(TaskConfig(kind="regression")).metrics(np.column_stack([ours, true]))
    assert found == pytest.approx(
        {
            "spearman": stats.spearmanr(ours, true)[0],
            "pearson": stats.pearsonr(ours, true)[0],
            "r2": metrics.r2_score(true, ours),
            "rmse": metrics.root_mean_squared_error(true, ours),
            "mae": metrics.mean_absolute_error(true, ours),
        }
    )


def ranking_reference(gains, scores):
    ranked = np.take_along_axis(gains, (-scores).argsort(1), 1) > 0
    return {
        "ndcg@10": metrics.ndcg_score(gains, scores, k=10),
        "mrr@10": np.mean([1 / (row.argmax() + 1) * row[:10].any() for row in ranked]),
        "recall@10": np.mean(ranked[:, :10].sum(1) / ranked.sum(1)),
    }


@seeded
def test_ranking(seed, base):
    rng, model = np.random.default_rng(seed), open_network(base)[0]
    gains = rng.integers(4, size=(6, 25)) * (rng.random((6, 25)) < 0.3)
    gains[:, 0] = 1
    pairs = [(f"q{q}", f"d{d}") for q in range(6) for d in range(25)]
    task = Retrieval(TaskConfig(kind="embedding"))
    encoded = task.encode(model, pairs)
    vectors = task.calibrated(rng.normal(size=(31, 8)))
    scores = np.reshape([row["score"] for row in task.predictions(vectors, encoded, None)], (6, 25))
    expected = pytest.approx(ranking_reference(gains, scores))
    assert task.metrics(task.tallies(vectors, encoded, gains.ravel())) == expected
    task = Reranking(TaskConfig(kind="rerank"))
    assert task.metrics(task.tallies(scores.reshape(-1, 1), encoded, gains.ravel())) == expected
    constant = task.tallies(np.zeros((150, 1)), encoded, -np.sort(-gains).ravel())
    assert task.metrics(constant)["mrr@10"] == 0


@seeded
def test_squad(seed):
    rng = np.random.default_rng(seed)
    words = ["The", "a", "an", "cat", "Cat,", "sat", "then", "U.S.", "1,000", "é", "-", "the-end"]
    for _ in range(100):
        answer, *truths = (
            " ".join(rng.choice(words, rng.integers(4))) for _ in range(rng.integers(1, 4))
        )
        golds = [truth for truth in truths if squad_words(truth)] or [""]
        exact = any(squad_words(gold) == squad_words(answer) for gold in golds)
        expected = max(word_f1(answer, gold) for gold in golds), float(exact)
        assert answer_scores(answer, truths) == pytest.approx(expected)


def test_squad_on_worked_values():
    assert answer_scores("The  Denver Broncos!", ["Carolina", "denver broncos"]) == (1, 1)
    assert answer_scores("cat cat sat", ["a cat sat on the mat"]) == (pytest.approx(4 / 7), 0)
    assert [answer_scores("", []), answer_scores("", ["x"]), answer_scores("x", [])] == [
        (1, 1),
        (0, 0),
        (0, 0),
    ]


@seeded
def test_the_oracle_finds_the_sentences_of_a_summary(seed):
    sentences = [f"Word{i} and thing{i} met here{i}." for i in range(8)]
    chosen = sorted(np.random.default_rng(seed).permutation(8)[:3].tolist())
    assert oracle(" ".join(sentences), (" ".join(sentences[i] for i in chosen),)) == chosen
    assert rouge("The cat sat.", ["the cat ran off"]) == pytest.approx((4 / 7, 2 / 5))

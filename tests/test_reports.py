"""Reports, comparisons, likely label errors, and rows to label next."""

import csv
import json
import random
import shlex
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from huggingface_hub import ModelCard
from scipy import stats
from sklearn import metrics

import plmforge
from plmforge.checkpoints.model import TaskConfig
from plmforge.reports.judged import judge, judge_writing
from plmforge.reports.uncertainty import compare, interval
from plmforge.tasks.classification import Classification, class_score
from plmforge.tasks.lexical import second_opinions, with_candidates
from plmforge.tasks.metrics import ratio_error
from plmforge.tasks.scoring import Reranking
from plmforge.tasks.task import Encoded
from plmforge.text.columns import Columns
from plmforge.text.examples import Examples
from tests.generators import topics
from tests.helpers import TOPICS, make_rows, sentence, write_csv
from tests.task_rows import MAKERS, task_rows
from tests.test_cli import invoke


def page_of(path):
    path = Path(path)
    return unescape((path / "report.html" if path.is_dir() else path).read_text())


def judged_on(true, predicted, metric="accuracy"):
    task = Classification(TaskConfig(labels=tuple("abc")))
    rows = Examples("rows", Columns(), [("",)] * len(true), ["abc"[i] for i in true])
    rows.places = [("rows", number) for number in range(len(true))]
    return judge(task, rows, [(slice(None), 5.0 * np.eye(3)[predicted], None)], metric)


def noisy(rng, true, share):
    return np.where(rng.random(len(true)) < share, rng.integers(3, size=len(true)), true)


@pytest.mark.filterwarnings("ignore")
def test_class_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    for _ in range(60):
        true, found = (rng.integers(rng.integers(1, 7), size=9) for _ in range(2))
        wanted = {
            "accuracy": metrics.accuracy_score(true, found),
            "macro_f1": metrics.f1_score(true, found, average="macro"),
            "weighted_f1": metrics.f1_score(true, found, average="weighted"),
            "balanced_accuracy": metrics.balanced_accuracy_score(true, found),
            "mcc": metrics.matthews_corrcoef(true, found),
        }
        assert {name: class_score(name, true, found) for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("count", [400, 40_000])
def test_intervals_match_scipy(count):
    rng = np.random.default_rng(0)
    true = rng.choice(3, count, p=[0.7, 0.2, 0.1])
    new, old = noisy(rng, true, 0.15), noisy(rng, true, 0.3)
    exact = stats.binomtest(int((new == true).sum()), count).proportion_ci(method="wilson")
    assert interval(judged_on(true, new)) == pytest.approx(exact, abs=1e-5)

    def gain(true, new, old):
        return class_score("macro_f1", true, new) - class_score("macro_f1", true, old)

    options = {"paired": True, "method": "percentile", "n_resamples": 600, "rng": rng, "batch": 20}
    low, high = stats.bootstrap((true, new, old), gain, **options).confidence_interval
    found = compare(judged_on(true, new, "macro_f1"), judged_on(true, old, "macro_f1"))
    assert (found["low"], found["high"]) == pytest.approx((low, high), abs=(high - low) / 8)
    assert (found["verdict"], len(found["changed"])) == ("better", (new != old).sum())
    assert found["better"] - found["worse"] == (new == true).sum() - (old == true).sum()


def test_few_rows_never_give_certainty():
    true = np.arange(30) % 3
    assert interval(judged_on(true, true, "macro_f1"))[0] < 0.9
    assert (
        compare(judged_on(true, true), judged_on(true, np.r_[[1, 2, 0, 1, 2], true[5:]]))["verdict"]
        == "unclear"
    )
    assert ratio_error([(value, 1) for value in (1, 2, 6)]) == pytest.approx(stats.sem([1, 2, 6]))


def test_a_narrow_miss_counts_only_on_a_row_that_was_trained_on():
    rows = Examples(
        "rows", Columns(), [("",)] * 3, [*"aab"], places=[("rows", n) for n in (1, 2, 3)]
    )
    answers = slice(None), np.log([[0.4, 0.6]] * 3), None
    judged = judge(Classification(TaskConfig(labels=("a", "b"))), rows, [answers], "accuracy")
    found = judged.knowing([False, True, True]).suspects()
    assert [(row["row"], row["suggested"], row["doubt"]) for row in found] == [(2, "b", 0.6)]


def test_a_wrong_label_that_the_model_learnt_is_found_from_the_other_rows():
    made = make_rows(200, ("food", "sport"))
    made[4]["label"] = "sport"
    true = np.array([row["label"] == "sport" for row in made], int)
    judged = judged_on(true, true)
    judged.rows.texts, judged.rows.places = (
        [(r["text"],) for r in made],
        [("rows", n + 1) for n in range(200)],
    )
    assert [(row["row"], row["suggested"]) for row in judged.knowing([True] * 200).suspects()] == [
        (5, "a")
    ]
    rng, rare = random.Random(0), (np.arange(600) < 40).astype(int)
    assert second_opinions([(sentence(rng, 9),) for _ in rare], rare)[1].max() < 0.5


def test_a_query_is_drawn_whole():
    texts, gains = [(query, d) for query in "ab" for d in "xy"], [1, 0, 0, 1]
    answers = slice(None), np.array([[1.0], [0], [1], [0]]), Encoded(texts, None, None, None)
    rows = Examples("rows", Columns(), texts, gains, kind="rerank")
    judged = judge(Reranking(TaskConfig(kind="rerank")), rows, [answers], "mrr@10")
    assert [judged.resampled(np.array(units)) for units in ([0, 0], [1, 1], [0, 1, 1, 1])] == [
        1,
        0.5,
        0.625,
    ]


def test_written_text_is_compared_as_it_is_scored():
    wanted = [f"The city of Paris, part {number}" for number in range(12)]
    rows = Examples("rows", Columns(), [("",)] * 12, [[text] for text in wanted], kind="seq2seq")
    rows.places, lower = [("rows", number + 1) for number in range(12)], [*map(str.lower, wanted)]
    losses = np.r_[0.3, 40, np.full(10, 0.001)], np.ones(12)
    new, old = (judge_writing(rows, "bleu", losses, texts) for texts in (wanted, lower))
    assert (compare(new, old)["verdict"], compare(new, old)["better"]) == ("better", 12)
    assert (new.suspects(), [row["row"] for row in old.suspects()]) == ([], [2])
    drawn = sacrebleu.corpus_bleu(
        [lower[0], lower[0], lower[11]], [[wanted[i] for i in (0, 0, 11)]]
    )
    assert old.resampled(np.array([0, 0, 11])) == pytest.approx(drawn.score / 100)


def test_a_mined_negative_is_no_label_error():
    texts, places = (
        [("red soup", "red bread"), ("red goal", "red match")],
        [("rows", 1), ("rows", 2)],
    )
    rows = with_candidates(
        Examples("rows", Columns(), texts, [1, 1], [""] * 2, [""] * 2, places, "rerank")
    )
    contrary = np.where(rows.labels, -9.0, 9.0)[:, None]
    answers = slice(None), contrary, Encoded(rows.texts, None, None, None)
    found = judge(Reranking(TaskConfig(kind="rerank")), rows, [answers], "mrr@10").suspects()
    assert len(rows.texts) == 4
    assert [(row["row"], row["text_pair"]) for row in found] == [(1, "red bread"), (2, "red match")]


def test_the_report_of_train_and_its_command(base):
    rows = [*make_rows(150), {"text": "soup", "label": ""}]
    write_csv(Path("my data.csv"), rows)
    options = {"epochs": 2, "seed": 3, "class_weights": True, "set": {"dropout": 0.0}}
    report = plmforge.train(
        "my data.csv", model=base, out="model", precision="fp32", **options
    ).report
    page = page_of("model")
    for part in (
        "confidence interval",
        "TF-IDF",
        "Learning curve",
        "Calibration",
        "against coverage",
    ):
        assert part in page
    assert f'"big">{report["metrics"]["accuracy"]:.1%}<' in page
    assert "skipped 1 of 151 rows for an empty label" in page
    weights = Path("model/model.safetensors").read_bytes()
    shutil.rmtree("model")
    invoke(*shlex.split(page.partition('id="command">')[2].partition("</pre>")[0])[1:])
    assert Path("model/model.safetensors").read_bytes() == weights


def test_only_the_report_quotes_the_data(base):
    rng = random.Random(0)
    rows = [row | {"text": f"{row['text']} zqxj"} for row in make_rows(600)]
    rows = [row | {"label": "food"} if rng.random() < 0.15 else row for row in rows]
    plmforge.train(rows, model=base, out="model", epochs=0)
    plmforge.compress("model", rows, out="small", method="quantization", max_drop=9)
    for name in "transformers", "onnx":
        plmforge.export("model", format=name, out=name)
    quoting = [str(path) for path in sorted(Path().glob("*/*")) if b"zqxj" in path.read_bytes()]
    assert quoting == ["model/report.html", "small/report.html"]
    assert "report.html" in Path("model/.gitignore").read_text().split()
    assert "plmforge compress model DATA --out small --max-drop 9" in page_of("small")
    assert all(part in page_of("small") for part in ("Before compression", "Speed against score"))
    card = ModelCard.load("model/README.md").data
    assert (card.pipeline_tag, card.library_name) == ("text-classification", "plmforge")
    scores = {each.metric_type: each.metric_value for each in card.eval_results}
    assert scores == pytest.approx(plmforge.load("model").report["metrics"], abs=1e-4)


def test_the_reports_of_pretraining(encoder, corpus):
    assert all(
        part in page_of(encoder)
        for part in ("confidence interval", "Before training", "Training loss")
    )
    loss = plmforge.evaluate(encoder, corpus, report="page.html")["metrics"]["loss"]
    assert f'"big">{loss:.3f}<' in page_of("page.html")


@pytest.mark.parametrize("kind", MAKERS)
def test_every_task_reports_and_compares(trained, kind):
    folder, rows = trained(kind), task_rows(kind, 60, seed=1)
    report = plmforge.load(folder).report
    assert f'"big">{report["metrics"][report["metric"]]:.1%}<' in page_of(folder)
    errors = None if kind == "extract" else "errors.csv"
    found = plmforge.evaluate(folder, rows, against=folder, errors=errors, report="page.html")
    assert ("Likely label errors" in page_of("page.html")) == bool(errors)
    assert (found["against"]["difference"], found["against"]["changed"]) == (0, [])
    assert "No clear difference" in page_of("page.html")
    assert found["metrics"] == plmforge.evaluate(folder, rows)["metrics"]


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        ("classification", lambda row: {"label": "sport" if row["label"] == "food" else "food"}),
        ("multilabel", lambda row: {"labels": sorted({*TOPICS} - {*row["labels"]})}),
        ("regression", lambda row: {"label": row["label"] + 200}),
        ("ner", lambda row: {"tokens": ["a", "soup"], "tags": ["O", "O"]}),
        ("choice", lambda row: {"label": 1 - row["label"]}),
    ],
)
def test_a_wrong_label_is_found(trained, kind, spoil):
    rows = task_rows(kind, 60, seed=1)
    rows[17] |= spoil(rows[17])
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    invoke("evaluate", trained(kind), "rows.jsonl", "--errors", "--report")
    found = list(csv.DictReader(Path("errors.csv").read_text().splitlines()))
    assert ("rows.jsonl", "18") in [(row["file"], row["row"]) for row in found]
    assert len(found) <= 3
    assert "labels are firmly contradicted" in page_of("report.html")


def test_against_an_old_model_with_other_labels_and_columns(classifier, base):
    old_rows = [
        {"title": row["text"], "label": row["label"].upper()}
        for row in make_rows(90, ("sport", "food"))
    ]
    plmforge.train(old_rows, model=base, out="old", epochs=0)
    rows = [row | {"title": row["text"]} for row in make_rows(60, seed=1)]
    write_csv(Path("test.csv"), rows)
    found = plmforge.evaluate(classifier, "test.csv", against="old")["against"]
    scores = [plmforge.evaluate(m, "test.csv")["metrics"]["accuracy"] for m in (classifier, "old")]
    assert [found["new"], found["old"]] == scores
    answers = (plmforge.predict(model, "test.csv") for model in (classifier, "old"))
    differ = {
        n
        for n, (a, b) in enumerate(zip(*answers, strict=True), 2)
        if a["label"] != b["label"].lower()
    }
    assert {row["row"] for row in found["changed"]} == differ
    assert found["p_value"] == pytest.approx(
        stats.binomtest(found["better"], found["better"] + found["worse"]).pvalue
    )
    assert "It is better" in invoke("evaluate", classifier, "test.csv", "--against", "old")


def test_a_model_that_writes_reports_and_compares(bases):
    rows = topics(60)
    plmforge.train(rows, model=bases["t5"], task="seq2seq", out="model", epochs=1)
    assert "chrf" in page_of("model")
    found = plmforge.evaluate(
        "model", rows, against=bases["t5"], errors="errors.csv", report="page.html"
    )
    assert found["against"]["old"] == plmforge.evaluate(bases["t5"], rows)["metrics"]["chrf"]


def test_evaluate_replaces_no_file_unasked(classifier, trained):
    data = write_csv(Path("test.csv"), make_rows(9))
    Path("page.html").write_text("mine")
    for options, cause in [
        ({"report": "page.html"}, "already exists"),
        ({"errors": data, "overwrite": True}, "the data itself"),
        ({"report": "more.csv"}, "ends in .html"),
        ({"against": trained("regression")}, "does regression"),
    ]:
        with pytest.raises(plmforge.InputError, match=cause):
            plmforge.evaluate(classifier, data, **options)
    assert Path("page.html").read_text() == "mine"


def test_uncertain_rows_are_unsure_varied_and_new(classifier):
    rng, sure = random.Random(0), [row["text"] for row in make_rows(300, seed=1)]
    mixes = [
        f"{a} {a} {b} {b}" for a, b in (("soup", "goal"), ("hotel", "bread"), ("coach", "train"))
    ]
    torn = [f"{mix} {sentence(rng, 2)}" for mix in mixes for _ in range(4)]
    texts = [*sure, *torn, *torn, "", *(row["text"] for row in make_rows(180))]
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    found = plmforge.predict(classifier, rows, uncertain=3)
    assert sorted(row["text"].split()[0] for row in found) == ["coach", "hotel", "soup"]
    assert all(texts[row["id"]] == row["text"] and row["label"] for row in found)
    everything = [row["text"] for row in plmforge.predict(classifier, rows, uncertain=5000)]
    assert len(everything) == len({*everything}) < len({*texts}) - 100


@pytest.mark.parametrize("kind", ["multilabel", "ner", "qa", "choice", "rerank", "regression"])
def test_uncertain_rows_of_other_tasks(trained, kind):
    rows = task_rows(kind, 40, seed=1)
    if kind == "regression":
        with pytest.raises(plmforge.InputError, match="measure of doubt"):
            plmforge.predict(trained(kind), rows, uncertain=5)
        return
    found, every = (plmforge.predict(trained(kind), rows, uncertain=n) for n in (5, None))
    assert len(found) == 5
    assert all(row in every for row in found)

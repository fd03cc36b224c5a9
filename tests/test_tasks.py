"""Each task from its file to its export."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import sentence_transformers
import torch
import transformers

import plmforge
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.objectives import supervised
from plmforge.objectives.supervised import Contrasting, Supervised
from plmforge.tasks.embedding import Retrieval, Similarity
from plmforge.tasks.kinds import task_for
from plmforge.text.columns import Columns
from plmforge.text.examples import read_examples
from plmforge.training import warm_start
from plmforge.training.strategy import Accumulate
from tests.helpers import FAMILIES, open_network, reference_inputs, save_reference, sentence
from tests.task_rows import MAKERS, task_rows

CLASSES = {
    "ner": "AutoModelForTokenClassification",
    "qa": "AutoModelForQuestionAnswering",
    "choice": "AutoModelForMultipleChoice",
    "rerank": "AutoModelForSequenceClassification",
    "multilabel": "AutoModelForSequenceClassification",
    "regression": "AutoModelForSequenceClassification",
}
PAIRS = [("was good", "the soup was in Paris"), ("a goal", "my old ticket and our one song")]
# One in four documents is on the query's topic, and only one of those is its own.
LEAST = {"embedding": 0.35}


@pytest.mark.parametrize("kind", MAKERS)
def test_the_task_is_inferred_and_learnt(trained, kind):
    result = plmforge.evaluate(trained(kind), task_rows(kind, 40, seed=1))
    assert (result["task"], result["count"]) >= (kind, 30)
    assert next(iter(result["metrics"].values())) > LEAST.get(kind, 0.9)


@pytest.mark.parametrize("kind", MAKERS)
def test_every_way_to_predict_agrees(trained, kind):
    rows = task_rows(kind, 12, seed=2)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = plmforge.load(trained(kind), device="cpu").predict(rows)
    for out in "a.parquet", "a.csv", "a.xlsx":
        plmforge.predict(trained(kind), "rows.jsonl", out=out, device="cpu")
    written = pyarrow.parquet.read_table("a.parquet").select(list(found[0])).to_pylist()
    assert written == found


def test_no_task_needs_torch_to_predict(trained):
    calls = (
        f"p.load({str(trained(k))!r}, device='cpu').predict({task_rows(k, 2)})" for k in MAKERS
    )
    code = f"import sys, plmforge as p; {'; '.join(calls)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_regression_answers_on_the_labels_scale(trained):
    result = plmforge.evaluate(trained("regression"), task_rows("regression", 50, seed=1))
    assert result["metrics"]["mae"] < 5


def their_outputs(folder, kind, texts):
    model, inputs = (
        getattr(transformers, CLASSES[kind]).from_pretrained(folder),
        reference_inputs(folder, texts),
    )
    with torch.no_grad():
        result = model(**{k: v[None] if kind == "choice" else v for k, v in inputs.items()})
    logits = (
        torch.stack([result.start_logits, result.end_logits], 2) if kind == "qa" else result.logits
    )
    if kind in ("ner", "qa"):
        return logits[inputs["attention_mask"].bool()].numpy()
    return logits.reshape(len(texts), -1).numpy()


def our_outputs(folder, texts):
    model = plmforge.load(folder, device="cpu", precision="fp32")
    return model.calibrated(model.bundle.described.tokenize(texts))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["ner", "qa", "choice", "rerank"])
def test_published_heads_give_the_outputs_of_transformers(tmp_path, family, kind):
    save_reference(
        tmp_path / "a", family, CLASSES[kind], num_labels={"ner": 3, "rerank": 1}.get(kind, 2)
    )
    assert read_checkpoint("a").config.task.kind == kind
    np.testing.assert_allclose(our_outputs("a", PAIRS), their_outputs("a", kind, PAIRS), atol=1e-4)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "electra", "modernbert"])
@pytest.mark.parametrize("kind", ["ner", "qa", "choice"])
def test_new_heads_export_for_each_family(tmp_path, family, kind):
    save_reference(tmp_path / "base", family, noise=0.02)
    plmforge.train(task_rows(kind, 40), model="base", out="a", epochs=0, precision="fp32")
    plmforge.export("a", out="b")
    np.testing.assert_allclose(our_outputs("a", PAIRS), their_outputs("b", kind, PAIRS), atol=2e-3)


@pytest.mark.parametrize("kind", MAKERS)
def test_exports(trained, kind):
    plmforge.export(trained(kind), out="graph", format="onnx")
    plmforge.export(trained(kind), out="copy")
    ours, theirs = (read_checkpoint(folder).config.task for folder in (trained(kind), "copy"))
    if kind != "embedding":
        assert (theirs.kind, theirs.thresholds, theirs.threshold) == (
            kind,
            ours.thresholds,
            ours.threshold,
        )
    if kind in CLASSES:
        expected = our_outputs(trained(kind), PAIRS)
        np.testing.assert_allclose(
            their_outputs("copy", kind, PAIRS), expected, atol=2e-3, rtol=1e-4
        )


def test_exports_load_in_sentence_transformers(trained):
    for kind in "embedding", "rerank":
        plmforge.export(trained(kind), out=kind)
    encoder, reranker = (
        plmforge.load(trained(k), precision="fp32") for k in ("embedding", "rerank")
    )
    vectors = sentence_transformers.SentenceTransformer("embedding").encode(list(PAIRS[0]))
    np.testing.assert_allclose(vectors, encoder.embed(list(PAIRS[0])), atol=1e-4)
    scores = sentence_transformers.CrossEncoder("rerank").predict(PAIRS)
    assert scores == pytest.approx([row["score"] for row in reranker.predict(PAIRS)], abs=2e-3)


def test_a_long_or_unanswerable_question_scores_as_it_is_predicted(trained):
    rng = random.Random(0)
    contexts = [f"{sentence(rng, n)} soup {sentence(rng, 200 - n)}" for n in range(0, 200, 9)]
    rows = [{"question": "was good", "context": text, "answer": "soup"} for text in contexts]
    rows += [{"question": sentence(rng, 300), "context": contexts[3], "answer": "soup"}]
    rows += [{"question": "was good", "context": sentence(rng, 12), "answer": ""}]
    found = plmforge.predict(trained("qa"), rows)
    assert [row["answer"] for row in plmforge.load(trained("qa")).predict(rows)] == [
        row["answer"] for row in found
    ]
    right = [(row["answer"] or "") == row["input_answer"] for row in found]
    assert plmforge.evaluate(trained("qa"), rows)["metrics"]["exact_match"] == np.mean(right) > 0.8
    assert found[-1]["answer"] is None
    assert all(
        row["context"][row["start"] : row["end"]] == row["answer"]
        for row in found[:20]
        if row["answer"]
    )


def gradient(objective, rows, pass_tokens):
    objective.network.zero_grad()
    Accumulate(objective.network, pass_tokens)(objective, rows)
    return torch.cat([weight.grad.flatten() for weight in objective.network.parameters()])


@pytest.mark.parametrize("kind", MAKERS)
def test_passes_of_any_size_give_the_gradient_of_one_batch(trained, kind, monkeypatch):
    monkeypatch.setattr(supervised, "KEPT_PASSES", 1)
    (model, network), found = open_network(trained(kind)), []
    examples = read_examples(task_rows(kind, 32, seed=3), Columns(), kind=kind)
    task = task_for(model.config.task, model, examples)
    for tokens in 10**6, 90:
        objective = (Contrasting if kind == "embedding" else Supervised)(
            network, task, task.encode(model, examples.texts), examples.labels, "", tokens
        )
        found.append(gradient(objective, np.arange(32), tokens))
    assert found[0].norm() > 0
    torch.testing.assert_close(found[1], found[0], atol=1e-5, rtol=1e-3)


def contrastive_loss(folder, form, texts, truths):
    model, network = open_network(folder)
    task = form(model.config.task)
    objective = Contrasting(network, task, task.encode(model, texts), truths, "")
    with torch.no_grad():
        return float(objective.loss_sums(np.arange(len(texts)))["task"]) / len(texts)


def test_a_shared_positive_is_never_a_negative(trained):
    shared = [("soup", "old bread"), ("cheese", "old bread"), ("soup", "good cheese")]
    assert contrastive_loss(trained("embedding"), Retrieval, shared[:2], [1, 1]) == 0
    assert contrastive_loss(trained("embedding"), Retrieval, shared[::2], [1, 1]) == 0
    assert contrastive_loss(trained("embedding"), Retrieval, shared, [1, 1, 1]) > 0.01


def test_the_losses_are_those_of_sentence_transformers(trained):
    from sentence_transformers import losses

    plmforge.export(trained("embedding"), out="copy")
    model, rng = sentence_transformers.SentenceTransformer("copy").eval(), random.Random(0)
    triples, scores = (
        [tuple(sentence(rng, 5) for _ in range(3)) for _ in range(6)],
        [0, 3, 1, 1, 5, 2],
    )
    vectors = [
        model.encode(list(side), convert_to_tensor=True) for side in zip(*triples, strict=True)
    ]
    ranking = losses.MultipleNegativesRankingLoss(model).compute_loss_from_embeddings(vectors, None)
    graded = losses.CoSENTLoss(model).compute_loss_from_embeddings(
        vectors[:2], torch.tensor(scores)
    )
    ours = contrastive_loss(trained("embedding"), Retrieval, triples, [1] * 6)
    assert ours == pytest.approx(float(ranking), rel=1e-3)
    ours = contrastive_loss(trained("embedding"), Similarity, [t[:2] for t in triples], scores)
    assert ours == pytest.approx(float(graded), rel=1e-3)


@pytest.mark.parametrize("kind", MAKERS)
def test_compression_reports_what_evaluate_finds(trained, kind):
    dev, settings = task_rows(kind, 90, seed=5), {"epochs": 1, "copies": 1, "speedups": [2]}
    options = {"max_drop": 100, "method": "pruning", "set": settings, "precision": "fp32"}
    small = plmforge.compress(trained(kind), task_rows(kind, 300), dev=dev, out="small", **options)
    assert small.config.network.encoder != read_checkpoint(trained(kind)).config.network.encoder
    metric = small.report["metric"]
    scores = [plmforge.evaluate(m, dev)["metrics"][metric] for m in ("small", trained(kind))]
    assert scores[0] > scores[1] - 0.25
    if kind not in ("embedding", "rerank"):
        assert scores[0] == pytest.approx(small.report["metrics"][metric], abs=0.05)
    plmforge.export("small", out="graph", format="onnx")


def test_an_empty_text_gets_a_row_of_its_own(trained):
    assert plmforge.load(trained("ner")).predict(["", " ", "soup"])[:2] == [{"entities": []}] * 2
    assert plmforge.load(trained("regression")).predict([""]) == [{"label": None}]
    assert plmforge.load(trained("qa")).predict([("was good", "")])[0]["answer"] is None
    assert plmforge.load(trained("extract")).predict([""])[0]["summary"] == ""


@pytest.mark.parametrize(
    ("first", "then"), [("ner", "embedding"), ("embedding", "ner"), ("qa", "regression")]
)
def test_a_model_goes_on_to_another_task(trained, first, then):
    model = plmforge.train(task_rows(then, 40), model=trained(first), out="a", epochs=0.5)
    assert model.config.task.kind == then
    if first == "embedding":
        assert (
            plmforge.predict("a", ["soup"], labels="soup,goal", template="{}")[0]["label"] == "soup"
        )
        assert plmforge.train(task_rows(first, 40), model="a", out="b", epochs=0).embed(
            ["a"]
        ).shape == (1, 64)


@pytest.mark.parametrize("factor", [1, 1000])
def test_regression_goes_on_at_any_scale(trained, factor):
    rows = [row | {"label": factor * row["label"]} for row in task_rows("regression", 90, seed=4)]
    report = plmforge.train(rows, model=trained("regression"), out="a", epochs=1).report
    assert report["metrics"]["r2"] > 0.9


def test_dev_rows_may_share_their_texts(base, monkeypatch):
    monkeypatch.setattr(warm_start, "CHUNK_TOKENS", 50)
    rows = [row | {"positive": f"soup {i % 3}"} for i, row in enumerate(task_rows("embedding", 60))]
    report = plmforge.train(
        rows[:40], dev=rows[40:], model=base, out="a", set={"keep": "last"}
    ).report
    assert report["rows"]["dev"] == 20

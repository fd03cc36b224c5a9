"""What defines each way to transfer."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import plmforge
from plmforge import InputError
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.inference.graph_engine import GraphEngine
from plmforge.nn.subspaces import unified
from plmforge.objectives import links
from plmforge.tasks.multilabel import Multilabel
from plmforge.tasks.task import Targets
from plmforge.training.schedule import Interleaved, Order
from plmforge.training.strategy import Accumulate
from plmforge.transfer import steadying
from plmforge.transfer.settings import Transfer
from plmforge.transfer.teaching import Taught, surest
from tests.helpers import (
    TOPICS,
    classifying,
    make_rows,
    reference_inputs,
    run_command,
    save_reference,
    write_csv,
)
from tests.task_rows import task_rows
from tests.test_loop import SETTINGS, assert_same_model, interrupt_at, watch_steps

TEXTS = ["the soup was bread and cheese", "a goal and a match"]


def train(base, method, rows=None, out="model", **options):
    settings = {"keep": "last", "refit": False} | options.pop("set", {})
    options = {"epochs": 1, "precision": "fp32", "device": "cpu"} | options
    return plmforge.train(
        rows or make_rows(90), model=base, out=out, method=method, set=settings, **options
    )


def changes(base, folder="model"):
    before, after = read_checkpoint(base).weights, load_file(f"{folder}/model.safetensors")
    shared = (name for name in before if name in after and before[name].shape == after[name].shape)
    return {
        name: after[name] - before[name]
        for name in shared
        if not torch.equal(after[name], before[name])
    }


@pytest.mark.parametrize("layer", [None, 2])
def test_features_are_those_of_the_frozen_layers(base, layer):
    model = train(base, "features", set={"features.layer": layer})
    assert not changes(base)
    mix, inputs = model.config.network.mix, reference_inputs(base, [(TEXTS[0],)])
    states = transformers.AutoModel.from_pretrained(base)(
        **inputs, output_hidden_states=True
    ).hidden_states
    expected = (
        states[layer] if layer else sum(share * x for share, x in zip(mix, states, strict=True))
    )
    np.testing.assert_allclose(model.embed(TEXTS[:1]), expected.mean(1).detach(), atol=1e-4)
    assert layer or (mix[0] != mix[1] and sum(mix) == pytest.approx(1))


def test_lora_merges_an_update_of_low_rank(base):
    train(base, "lora", set={"lora.rank": 2})
    found = changes(base)
    assert {name.split(".", 3)[3] for name in found} == {"mixer.query.weight", "mixer.value.weight"}
    assert {int(torch.linalg.matrix_rank(change, rtol=1e-3)) for change in found.values()} == {2}
    plmforge.export("model", out="copy")


def test_adapters_come_back_with_their_head_in_a_new_process(base):
    model = train(base, "adapters")
    assert all("_norm." in name for name in changes(base))
    assert load_file("model/model.safetensors")["encoder.layers.0.mixer_adapter.down.weight"].any()
    printed = run_command(
        "predict", "model", "--text", TEXTS[0], "--precision", "fp32", check=True
    ).stdout
    assert json.loads(printed) == {"text": TEXTS[0]} | model.predict(TEXTS[:1])[0]
    plmforge.export("model", out="graph", format="onnx")


def test_prompt_tuning_trains_only_its_vectors(base):
    model = train(base, "prompt-tuning", set={"prompt.length": 3})
    size, name = read_checkpoint(base).tokenizer.size, "encoder.embedding.tokens.weight"
    assert model.bundle.described.tokenize([("a",)]).ids.tolist() == [
        2,
        size,
        size + 1,
        size + 2,
        5,
        3,
    ]
    before, after = read_checkpoint(base).weights[name], load_file("model/model.safetensors")[name]
    assert not changes(base)
    assert torch.equal(before[:size], after[:size])
    assert torch.cdist(after[size:], before).min() > 0.01
    plmforge.export("model", out="copy")


def test_lm_bff_scores_label_words_in_the_blank(tmp_path):
    reference = save_reference(
        tmp_path / "base", "bert", "AutoModelForMaskedLM", max_position_embeddings=128
    )
    model = train("base", "lm-bff", epochs=0, set={"cloze.template": "was [MASK] good"})
    texts, head = (
        model.bundle.described.tokenize([("soup",)]),
        model.bundle.floats["head.output.weight"],
    )
    words = torch.cdist(torch.tensor(head), reference.get_output_embeddings().weight).argmin(1)
    ids = texts.ids.tolist()
    assert all(word in ids[5:] for word in words)  # Each class has a demonstration.
    logits = reference(torch.tensor([ids])).logits[0, ids.index(4), words]
    ours = plmforge.load("model", precision="fp32", device="cpu").outputs(texts, np.arange(1))[1][0]
    np.testing.assert_allclose(ours, logits.detach(), atol=1e-4)


def steadied(classifier, monkeypatch, **settings):
    """The losses of one step, and the nudges and the task's loss in each of its passes."""
    objective, seen = (
        classifying(classifier, [(t,) for t in TEXTS], np.array([2, 0]), [1, 1, 1]),
        [],
    )
    nudged, outputs = steadying.nudged, type(objective).outputs

    def spy(*arguments, **options):
        context = nudged(*arguments, **options)
        seen.append(context.gen)
        return context

    def watched(self, rows):
        logits = outputs(self, rows)
        frame = seen[0].gi_frame if seen else None
        nudges = frame.f_locals["nudges"].values() if frame else ()
        passes.append(([n.values.detach().clone() for n in nudges], logits.detach()))
        return logits

    passes = []
    monkeypatch.setattr(steadying, "nudged", spy)
    monkeypatch.setattr(type(objective), "outputs", watched)
    strategy = steadying.Steadied(objective.network, 999, Transfer(**settings))
    return objective, strategy(objective, np.arange(2)), passes


def test_freelb_ascends_within_its_bound_and_averages_the_gradients(classifier, monkeypatch):
    objective, _, passes = steadied(classifier, monkeypatch, freelb={"steps": 4, "bound": 0.2})
    targets = objective.targets(np.arange(2))
    losses = [float(links.loss_sum(logits, targets)) for _, logits in passes]
    assert losses == sorted(losses)
    assert losses[0] < losses[-1]
    assert [float(part.norm()) for part in passes[-1][0][0].split([8, 7])] == pytest.approx(
        [0.2] * 2
    )
    mean = np.mean(
        [(logits.softmax(1).numpy() - targets.wanted).mean(0) for _, logits in passes], 0
    )
    np.testing.assert_allclose(objective.network.head.output.bias.grad, mean, atol=1e-6)


@pytest.mark.parametrize("normalised", [False, True])
def test_smoothness_is_the_divergence_under_a_worse_nudge(classifier, monkeypatch, normalised):
    _, losses, passes = steadied(classifier, monkeypatch, smoothness={"normalised": normalised})
    (_, clean), (_, noisy), ([nudge], worst) = passes

    def both_ways(a, b):
        p, q = (torch.distributions.Categorical(logits=x) for x in (a, b))
        return float(
            (
                torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
            ).mean()
        )

    assert float(losses["smoothness"]) == pytest.approx(both_ways(clean, worst), rel=1e-2)
    assert both_ways(clean, worst) > 20 * both_ways(clean, noisy)
    assert (nudge.abs().max() > 0.1) == normalised


def test_self_ensembling_keeps_the_running_average(base, monkeypatch):
    name, steps, call = "encoder.layers.0.mixer.value.weight", [], Accumulate.__call__

    def watched(self, objective, rows):
        steps.append(objective.network.get_parameter(name).detach().clone())
        return call(self, objective, rows)

    monkeypatch.setattr(Accumulate, "__call__", watched)
    train(base, "self-ensemble", set={"average.memory": 0.5, "evaluations": 1})
    kept, average = load_file("model/model.safetensors")[name], steps[0]
    for weight in steps:
        average = average.lerp(weight, 0.5)
    assert (kept - average).norm() < 0.6 * (kept - steps[0]).norm()
    assert (kept - steps[0]).norm() < (steps[-1] - steps[0]).norm()


def test_a_teachers_share_is_annealed():
    taught = Taught({7: torch.tensor([[0.5, 0.5]])}, np.ones(8), annealed=True, done=0.75)
    assert taught(np.array([7]), torch.tensor([[1.0, 0.0]])).tolist() == [[0.875, 0.125]]


def test_the_surest_rows_of_each_class_get_labels():
    soft = torch.tensor([[0.9, 0.1], [0.99, 0.01], [0.4, 0.6], [0.3, 0.7]]).split(1)
    assert surest(soft, [each.round() for each in soft], 0.5, by_class=True).tolist() == [1, 3]


def test_pseudo_labels_train_on_the_corpus_and_never_on_dev(base, monkeypatch, capsys):
    dev, sizes = make_rows(30, seed=1), set()
    Path("more.txt").write_text("\n".join(row["text"] for row in make_rows(90, seed=2) + dev))
    watch_steps(monkeypatch, lambda _, rows, loss: sizes.add(rows.max()))
    train(base, "pseudo-labels", make_rows(30), dev=dev, corpus="more.txt")
    told = capsys.readouterr().err
    assert max(sizes) >= 60
    assert 60 < int(told.split("Round 2 of 2: ")[1].split()[2]) <= 90


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("classification", "lora,freelb,smart"),
        ("ner", "adapters,sift,bam"),
        ("qa", "mt-dnn-kd,prompt-tuning"),
        ("embedding", "lora,smart"),
        ("choice", "self-ensemble,freelb"),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_methods_combine(base, kind, method, precision):
    report = train(
        base, method, task_rows(kind, 40), precision=precision, set={"pass_tokens": 60}
    ).report
    assert not report["stopped"]
    assert len(report["history"]) > 1
    assert all(change.isfinite().all() for change in changes(base).values())
    assert changes(base) or "prompt" in method


def test_a_run_with_an_average_and_a_teacher_resumes_exactly(base, monkeypatch):
    train(base, "smart,bam,lora", out="whole")
    watch_steps(monkeypatch, interrupt_at(2, 8))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(base, "smart,bam,lora")
    train(base, "smart,bam,lora")
    assert_same_model("whole", "model")


def test_stilts_keeps_the_encoder_and_drops_the_head(classifier):
    model = train(classifier, "stilts", make_rows(60, ("food", "music")), epochs=0)
    assert model.labels == ["food", "music"]
    assert not changes(classifier)


def test_x_bert_trains_a_label_only_within_its_cluster(base):
    task = train(base, "x-bert", task_rows("multilabel", 200), epochs=3).task
    clusters = np.array(task.config.clusters)
    targets = task.targets(None, [["food"]])
    assert targets.weights[0].tolist() == [*(clusters == clusters[0]), 1, 1]
    [found] = Multilabel(task.config).predictions(np.zeros((1, 6)), None, 1)
    assert found["top_k"][0]["score"] == 0.25
    assert plmforge.evaluate("model", task_rows("multilabel", 50, 1))["metrics"]["micro_f1"] > 0.8


def test_bertsum_marks_each_sentence_and_blocks_repeats(trained):
    model = plmforge.load(trained("extract"))
    encoded = model.task.encode(
        model.bundle.described, [("Paris was a good one. Paris was a bad one. Paris",)]
    )
    assert encoded.texts.segments[encoded.texts.ids == 2].tolist() == [0, 0, 1, 0]
    task = type(model.task)(model.task.config.but(least=2))
    falling = -np.arange(len(encoded.texts.ids), dtype=float)[:, None]
    assert task.predictions(falling, encoded, None)[0]["sentences"] == [0, 2]


@pytest.fixture
def files():
    for kind in "classification", "ner", "regression":
        Path(f"{kind}.jsonl").write_text("\n".join(map(json.dumps, task_rows(kind, 150))))
    return ["topic=classification.jsonl", "ner.jsonl", "regression.jsonl"]


def test_several_tasks_are_answered_in_one_pass(base, files, monkeypatch):
    model, passes, encode = train(base, "mt-dnn", files, epochs=3, lr=1e-3), [], GraphEngine.encode
    monkeypatch.setattr(GraphEngine, "encode", lambda *a: passes.append(1) or encode(*a))
    texts = [*TEXTS, TEXTS[0] * 20]
    found = model.predict(texts)
    assert len(passes) == 1
    assert [e["text"] for e in found[0]["ner"]["entities"]] == ["soup", "bread", "cheese"]
    for name, key in ("topic", "score"), ("regression", "label"):
        alone = plmforge.load(f"model#{name}", device="cpu").predict(texts)
        assert [row[name][key] for row in found] == pytest.approx(
            [row[key] for row in alone], rel=1e-3
        )
    assert plmforge.evaluate("model#topic", make_rows(30, seed=1))["metrics"]["accuracy"] > 0.9
    plmforge.export("model#ner", out="copy")
    plmforge.predict("model", text=TEXTS, out="a.csv")
    assert "topic_label" in Path("a.csv").read_text()
    with pytest.raises(InputError, match="MODEL#topic"):
        plmforge.evaluate("model", make_rows(3))


@pytest.mark.parametrize(("in_turns", "share"), [(False, 0.75), (True, 0.5)])
def test_tasks_are_sampled_by_size_or_in_turns(in_turns, share):
    orders = [Order(name, np.arange(rows), SETTINGS) for name, rows in (("big", 48), ("small", 16))]
    course = Interleaved(orders, SETTINGS, in_turns=in_turns)
    lessons = [course.lesson(step, 0) for step in range(course.steps)]
    assert np.mean([name == "big" for name, _ in lessons]) == share
    assert sorted(np.concatenate([rows for name, rows in lessons if name == "big"][:12])) == [
        *range(48)
    ]


def test_refinement_ends_on_the_first_task(base, files):
    assert train(base, "mt-bert,bam", files[:2]).labels == ["food", "sport", "travel"]


def test_a_set_that_does_not_help_is_left_out(base, files, capsys):
    Path("other.jsonl").write_text("\n".join(map(json.dumps, task_rows("ner", 60, seed=1))))
    model = train(base, "mt-bioner", ["ner.jsonl", "other.jsonl"], epochs=0)
    assert "with other: left out" in capsys.readouterr().err
    assert model.config.task == plmforge.load("model#ner").config.task


def test_sbert_wk_matches_a_naive_reference(base):
    states = torch.randn(3, 6, 16, generator=torch.Generator().manual_seed(0)).cumsum(1) + 2
    vectors, importance = unified(states)
    for layers, vector, weight in zip(states.numpy(), vectors, importance, strict=True):
        unit, novelty, alignment = layers / np.linalg.norm(layers, axis=1, keepdims=True), [], []
        for depth in range(6):
            near = unit[[d for d in range(6) if 0 < abs(d - depth) <= 2]]
            novelty.append(abs(np.linalg.qr(np.vstack([near, unit[depth]]).T)[1][-1, -1]))
            alignment.append(1 / (near @ unit[depth]).mean())
        shares = (novelty / np.sum(novelty) + alignment / np.sum(alignment)) / 2
        np.testing.assert_allclose(vector, shares @ layers, atol=1e-3)
        assert weight == pytest.approx(np.var((unit[1:] * unit[:-1]).sum(1)), rel=1e-3)
    reference = transformers.AutoModel.from_pretrained(base)
    layers = reference(**reference_inputs(base, [TEXTS[:1]]), output_hidden_states=True)[-1]
    vectors, shares = unified(torch.stack(layers[1:], 2)[0, :-1].detach())
    [ours] = plmforge.embed(base, TEXTS[:1], pooling="sbert-wk")
    np.testing.assert_allclose(ours, (shares / shares.sum()).float() @ vectors, atol=1e-2)


@pytest.mark.parametrize("kind", ["AutoModelForPreTraining", "AutoModelForSequenceClassification"])
def test_labels_without_training_follow_the_models_own_head(tmp_path, kind):
    names = dict(enumerate(["contradiction", "neutral", "entailment"]))
    reference = save_reference(tmp_path / "m", "bert", kind, id2label=names)
    [found] = plmforge.predict("m", TEXTS[:1], labels="soup, goal", template="was {}", top_k=2)
    result = reference(**reference_inputs("m", [(TEXTS[0], "was soup"), (TEXTS[0], "was goal")]))
    chances = result.logits.softmax(1)[:, 2] if "Sequence" in kind else result[1].softmax(1)[:, 0]
    expected = dict(zip(["soup", "goal"], chances.logit().softmax(0).tolist(), strict=True))
    assert {row["label"]: row["score"] for row in found["top_k"]} == pytest.approx(
        expected, abs=1e-4
    )


def test_a_sentence_encoder_matches_labels_and_finds_phrases(trained):
    model, labels = trained("embedding"), [words[1] for words in TOPICS.values()]
    found = plmforge.predict(
        model, ["bread bread a", "goal goal the", ""], labels=labels, template="{}"
    )
    assert [row["label"] for row in found] == ["soup", "match", None]
    text = "the soup, and cheese and the goal"
    [found] = plmforge.predict(model, [text], keyphrases=3)
    vectors = plmforge.embed(model, [text, *(phrase["text"] for phrase in found["keyphrases"])])
    assert [p["score"] for p in found["keyphrases"]] == pytest.approx(
        vectors[1:] @ vectors[0], abs=1e-3
    )
    assert [p["text"] for p in found["keyphrases"]].index("goal") in (1, 2)


def test_the_listwise_loss_is_cross_entropy_within_each_group():
    outputs, groups = torch.randn(5, 1), np.array([0, 0, 1, 1, 1])
    loss = links.loss_sum(
        outputs, Targets("listwise", np.array([[0.0], [1], [0], [0], [1]]), groups=groups)
    )
    torch.testing.assert_close(
        loss, -outputs[:2, 0].log_softmax(0)[1] - outputs[2:, 0].log_softmax(0)[2]
    )


def test_a_shared_text_is_held_out_of_every_task(base):
    rows = make_rows(120)
    write_csv(Path("train.csv"), rows)
    write_csv(Path("size.csv"), [row | {"label": len(row["text"]) > 45} for row in rows])
    model = train(base, "mt-dnn", ["train.csv", "size.csv"], epochs=0)
    assert not {*model.bundle.private["trained_rows"]} & {*model.bundle.private["dev_rows"]}
    with pytest.raises(InputError, match="holds"):
        plmforge.export("model#train_task", out="model", overwrite=True)

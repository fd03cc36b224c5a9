"""`train` from end to end, on a tiny random base model."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import plmforge
from plmforge import InputError
from plmforge.support.atomic import NewFolder
from plmforge.training import warm_start
from tests.helpers import classifying, make_rows, save_reference, sentence, write_csv


def accuracy(model, rows):
    return plmforge.evaluate(model, rows)["metrics"]["accuracy"]


def test_the_folder_is_complete_and_holds_no_text(classifier):
    shutil.copytree(classifier, "moved")
    assert accuracy("moved", make_rows(90, seed=1)) > 0.95
    assert json.loads(Path("moved/config.json").read_text())["format_version"] == 1
    report = plmforge.load("moved").report
    assert report["rows"] == {"train": 144, "dev": 36}
    assert report["baseline"]["accuracy"] > 0.9
    stored = b"".join(
        path.read_bytes() for path in Path("moved").iterdir() if path.suffix != ".html"
    )
    assert not any(row["text"].encode() in stored for row in make_rows(180))


def test_a_messy_file_gives_the_same_model(base, tmp_path):
    rows = make_rows(90)
    write_csv(tmp_path / "clean.csv", rows)
    lines = [
        f"{r['text']};{r['label'].title() + ' ' if i % 7 == 0 else r['label']}"
        for i, r in enumerate(rows)
    ]
    messy = "\r\n".join(["Tickets", "", "Text;LABEL", *lines[:9], ";", *lines[9:], ""])
    Path("messy.csv").write_bytes(messy.encode("utf-16"))
    for name in "clean", "messy":
        plmforge.train(f"{name}.csv", model=base, out=name, epochs=1)
    assert (
        Path("clean/model.safetensors").read_bytes() == Path("messy/model.safetensors").read_bytes()
    )
    assert plmforge.load("messy").labels == ["food", "sport", "travel"]


def test_eight_examples_a_class(base):
    model = plmforge.train(make_rows(24), model=base, out="model")
    assert accuracy("model", make_rows(90, seed=1)) > 0.85
    assert model.report["rows"]["dev"] > 0
    assert len(load_file("model/private.safetensors")["trained_rows"]) == 24
    assert max(p["score"] for p in model.predict(make_rows(90, seed=1))) < 0.999


def test_fine_tuning_learns_what_frozen_features_cannot(base):
    rng, words = random.Random(0), ["soup", "goal"]
    rows = []
    for _ in range(600):
        first, second = rng.choices(words, k=2)
        rows.append(
            {
                "premise": first,
                "hypothesis": f"{second} {sentence(rng, 3)}",
                "label": first == second,
            }
        )
    options = {"epochs": 12, "lr": 2e-3, "precision": "fp32", "set": {"dropout": 0, "patience": 9}}
    model = plmforge.train(rows, model=base, out="model", **options)
    assert model.report["history"][0]["metric"] < 0.9 < model.report["metrics"]["accuracy"]
    pairs = [("soup", "soup a the my"), ("soup", "goal a the my")]
    assert [p["label"] for p in model.predict(pairs)] == ["true", "false"]
    with pytest.raises(InputError, match="pairs"):
        model.predict(["soup"])


def test_training_reads_past_the_window(base):
    rng = random.Random(0)
    rows = [row | {"text": f"{sentence(rng, 60)} {row['text']}"} for row in make_rows(240)]
    whole = plmforge.train(rows, model=base, out="whole", epochs=1)
    cut = plmforge.train(rows, model=base, out="cut", epochs=1, max_length=48)
    assert whole.report["metrics"]["accuracy"] > 0.85
    assert cut.report["metrics"]["accuracy"] < 0.6


def test_the_warm_start_is_logistic_regression(classifier, monkeypatch):
    monkeypatch.setattr(warm_start, "ITERATIONS", 300)
    torch.manual_seed(0)
    classes = np.arange(300) % 3
    features = torch.randn(300, 64) + torch.eye(64)[classes] + 2
    task = classifying(classifier, [], classes, np.bincount(classes))
    for weight in task.network.head.output.parameters():
        weight.data.zero_()
    probe = warm_start.fit_probe(task, features, classes, penalty=0.1)
    centred = (features - features.mean(0)).double().numpy()
    inputs = np.c_[centred / np.sqrt((centred**2).sum(1).mean()), np.ones(300)]
    expected = LogisticRegression(C=10, fit_intercept=False, tol=1e-8).fit(inputs, classes)
    np.testing.assert_allclose(
        probe(features).softmax(1), expected.predict_proba(inputs), atol=2e-3
    )


def test_skewed_classes(base):
    rng = random.Random(0)

    def rows(count):
        # "soup" marks the rare class, but is commoner still among the many other rows.
        labels = ["rare" if index % 10 == 0 else "usual" for index in range(count)]
        marked = [label == "rare" or rng.random() < 0.25 for label in labels]
        return [
            {"text": "soup " * 3 * mark + sentence(rng, 9), "label": label}
            for mark, label in zip(marked, labels, strict=True)
        ]

    train, test = rows(1000), rows(500)
    plain = plmforge.train(train, model=base, out="plain", epochs=0)
    plmforge.train(
        train, model=base, out="weighted", epochs=1, class_weights=True, metric="Balanced-Accuracy"
    )
    assert plain.report["settings"]["metric"] == "macro_f1"
    scores = [
        plmforge.evaluate(m, test)["metrics"]["balanced_accuracy"] for m in ("plain", "weighted")
    ]
    assert scores[0] < 0.65
    assert scores[1] > 0.8


def test_min_precision_withholds_unsure_labels(base):
    rng = random.Random(0)
    vague = [{"text": sentence(rng, 10), "label": row["label"]} for row in make_rows(600)]
    model = plmforge.train(
        make_rows(600) + vague[:400], model=base, out="model", epochs=0, min_precision=0.95
    )
    assert 0.5 < model.report["metrics"]["coverage"] < 0.75
    assert model.predict(["soup bread cheese and a soup"])[0]["label"] == "food"
    unclear = model.predict(vague[400:], top_k=1)
    assert sum(prediction["label"] is None for prediction in unclear) > 150
    assert all(prediction["top_k"][0]["label"] in model.labels for prediction in unclear)
    result = plmforge.evaluate("model", make_rows(300, seed=1) + vague[400:])["metrics"]
    assert result["precision"] > 0.93 > result["accuracy"]


@pytest.mark.parametrize(
    "labels", [("music",), ("music", "sport"), ("travel", "music", "sport", "food")]
)
def test_new_classes_join_the_old_ones(classifier, labels):
    rows = [row | {"label": row["label"].upper()} for row in make_rows(160, labels, seed=4)]
    model = plmforge.train(rows, model=classifier, out="more")
    assert model.labels == ["food", "sport", "travel", "MUSIC"]
    assert accuracy("more", make_rows(200, ("food", "sport", "travel", "music"), seed=5)) > 0.9
    if "food" not in labels:
        old, new = (
            load_file(f"{m}/model.safetensors")["head.output.weight"] for m in (classifier, "more")
        )
        assert torch.equal(old[[0, 2]], new[[0, 2]])


def test_rows_that_the_base_model_trained_on_are_not_scored(classifier):
    plmforge.train(make_rows(180), model=classifier, out="again", epochs=0, seed=7)
    first, second = (load_file(f"{m}/private.safetensors") for m in (classifier, "again"))
    assert torch.equal(first["dev_rows"], second["dev_rows"])


def test_a_published_head_is_kept_only_if_its_labels_occur(tmp_path):
    kind = "AutoModelForSequenceClassification"
    save_reference(tmp_path / "named", "distilbert", kind, id2label={0: "SPORT", 1: "FOOD"})
    save_reference(tmp_path / "other", "distilbert", kind)
    kept = plmforge.train(make_rows(90), model="named", out="a", epochs=1)
    replaced = plmforge.train(make_rows(90), model="other", out="b", epochs=1)
    assert kept.labels == ["SPORT", "FOOD", "travel"]
    assert replaced.labels == ["food", "sport", "travel"]


def test_a_dev_file_with_an_unseen_label_or_repeated_rows(base, capsys):
    dev = make_rows(8, ("food", "music"), seed=1) + make_rows(3)
    model = plmforge.train(make_rows(60), dev=dev, model=base, out="model", epochs=0)
    assert model.report["rows"] == {"train": 60, "dev": 7}
    told = capsys.readouterr().err
    assert "4 rows have labels unseen in training: 'music'" in told
    assert "3 rows repeat a training text" in told


def relabelled(label):
    return [row | {"label": label(index)} for index, row in enumerate(make_rows(90))]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (make_rows(20, ("food",)), {}, "one class"),
        (relabelled(lambda i: f"id{i}"), {}, "different value in most rows"),
        ([{"text": f"บัตรของฉันหาย {i}", "label": i % 2} for i in range(40)], {}, "unknown tokens"),
        (make_rows(30), {"set": ["warmpu=0.2"]}, "Did you mean 'warmup'"),
        (make_rows(30), {"set": {"window": 5000}}, "48 tokens at most"),
        (make_rows(30), {"lr": -1}, "lr"),
        (make_rows(30), {"min_precision": 95}, "min_precision"),
        (make_rows(30), {"max_length": 2}, "at least 5"),
        (make_rows(30), {"metric": "acuracy"}, "Did you mean 'accuracy'"),
        (make_rows(30), {"device": "cuda:99"}, "device"),
        (make_rows(30), {"model": "./nowhere"}, "not a folder"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(base, rows, options, cause):
    with pytest.raises(InputError, match=cause):
        plmforge.train(rows, out="model", **{"model": base, **options})
    assert not list(Path().iterdir())


def test_a_folder_is_replaced_only_when_asked(base, classifier, tmp_path):
    shutil.copytree(classifier, "model")
    with pytest.raises(InputError, match="--overwrite"):
        plmforge.train(make_rows(30), model=base, out="model")
    with pytest.raises(InputError, match="one class"):
        plmforge.train(make_rows(9, ("food",)), model=base, out="model", overwrite=True)
    assert Path("model/config.json").read_text() == (classifier / "config.json").read_text()
    data = write_csv(tmp_path / "model/data.csv", make_rows(30))
    for out in "model", ".":
        with pytest.raises(InputError, match="holds"):
            plmforge.train(data, model=base, out=out, overwrite=True)
    plmforge.train(make_rows(80, ("music", "food")), model="model", out="model", overwrite=True)
    assert "music" in plmforge.load("model").labels


def test_two_commands_cannot_share_an_output(base):
    with NewFolder("model", overwrite=False), pytest.raises(InputError, match="Another command"):
        plmforge.train(make_rows(30), model=base, out="model")


def test_a_refit_keeps_the_penalty_that_its_calibration_assumes(base, monkeypatch):
    penalties, fit = [], warm_start.fit_probe
    monkeypatch.setattr(warm_start, "MIN_ROWS_TO_CHOOSE", 1)
    monkeypatch.setattr(warm_start, "PENALTIES", (7.0,))
    monkeypatch.setattr(warm_start, "fit_probe", lambda *a: penalties.append(a[3]) or fit(*a))
    assert plmforge.train(make_rows(60), model=base, out="model").report["refit_rows"] == 60
    assert penalties == [7.0, 7.0]


def test_further_training_keeps_the_threshold(base):
    first = plmforge.train(make_rows(300), model=base, out="a", epochs=0, min_precision=0.9)
    second = plmforge.train(make_rows(90, seed=1), model="a", out="b", epochs=0)
    assert second.config.task.threshold == first.config.task.threshold < 1

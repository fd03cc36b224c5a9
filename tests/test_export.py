import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import plmforge
from plmforge import InputError
from plmforge.checkpoints import stock_head
from tests.helpers import FAMILIES, make_rows, reference_inputs, save_reference

TEXTS = [row["text"] for row in make_rows(20, seed=5)]


def make_sentence_encoder(folder, flag, *more_modules):
    save_reference(folder, "bert")
    kinds = {"Transformer": "", "Pooling": "1_Pooling", **{k: f"2_{k}" for k in more_modules}}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": False}
    pooling[f"pooling_mode_{flag}"] = True
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 40}))


def assert_pipeline_agrees(model):
    plmforge.export(model, out="exported")
    ours = plmforge.load(model, precision="fp32").predict(TEXTS)
    theirs = transformers.pipeline("text-classification", "exported", device="cpu")(TEXTS)
    assert [p["label"] for p in theirs] == [p["label"] for p in ours]
    assert [p["score"] for p in theirs] == pytest.approx([p["score"] for p in ours], abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_classifier_gives_the_same_results_in_the_pipeline(tmp_path, family):
    save_reference(tmp_path / "base", family)
    plmforge.train(make_rows(90), model="base", out="model", epochs=1, precision="fp32")
    assert_pipeline_agrees("model")


@pytest.mark.parametrize("flag", ["cls_token", "max_tokens"])
def test_a_classifier_on_any_sentence_encoder_exports(tmp_path, flag):
    make_sentence_encoder(tmp_path / "base", flag)
    plmforge.train(make_rows(90), model="base", out="model", epochs=1, precision="fp32")
    assert_pipeline_agrees("model")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "kind", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForSequenceClassification"]
)
def test_the_round_trip_is_exact(tmp_path, family, kind):
    reference = save_reference(tmp_path / "source", family, kind)
    plmforge.export("source", out="copy")
    before, after = (load_file(f"{name}/model.safetensors") for name in ("source", "copy"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    copy = getattr(transformers, kind).from_pretrained("copy")
    texts = [(text,) for text in TEXTS]
    expected = reference(**reference_inputs("source", texts))[0]
    torch.testing.assert_close(copy(**reference_inputs("copy", texts))[0], expected)


def test_a_cased_pair_model_keeps_its_ids_and_segments(base):
    rows = [row | {"text_pair": "Paris and paris"} for row in make_rows(60)]
    model = plmforge.train(rows, model=base, out="model", epochs=0)
    plmforge.export("model", out="exported")
    pair = ("Paris was good", "paris Paris")
    theirs = transformers.AutoTokenizer.from_pretrained("exported")(*pair)
    ours = model.bundle.described.tokenize([pair])
    assert theirs["input_ids"] == ours.ids.tolist()
    assert theirs["token_type_ids"] == ours.segments.tolist() == [0] * 5 + [1] * 3
    assert ours.ids[1] != ours.ids[5]


@pytest.mark.parametrize(
    "modules", [("mean_tokens", "Normalize"), ("cls_token",), ("max_tokens", "Normalize")]
)
def test_sentence_encoders_match_and_export(tmp_path, modules):
    make_sentence_encoder(tmp_path / "source", *modules)
    ours = plmforge.load("source").embed(TEXTS)
    plmforge.export("source", out="copy")
    for folder in "source", "copy":
        reference = SentenceTransformer(folder, device="cpu")
        np.testing.assert_allclose(ours, reference.encode(TEXTS), atol=1e-5)
    reference.save("saved-by-them")
    np.testing.assert_allclose(ours, plmforge.load("saved-by-them").embed(TEXTS), atol=1e-5)


def test_pooling_that_we_cannot_reproduce_is_refused(tmp_path):
    make_sentence_encoder(tmp_path, "mean_tokens", "Dense")
    with pytest.raises(InputError, match="Dense"):
        plmforge.load(tmp_path)


def test_export_names_what_is_lost_and_holds_nothing_private(base, capsys):
    plmforge.train(make_rows(300), model=base, out="model", epochs=0, min_precision=0.9)
    capsys.readouterr()
    plmforge.export("model", out="exported")
    for told in capsys.readouterr().err, Path("exported/README.md").read_text():
        assert "windows" in told
        assert "always gives a label" in told
    files = {path.name: path.read_bytes() for path in Path("exported").iterdir()}
    assert not {"private.safetensors", "training.json"} & files.keys()
    assert not any(str(base.parent).encode() in content for content in files.values())


def test_a_wrong_export_is_not_published(classifier, monkeypatch):
    monkeypatch.setattr(stock_head, "MEAN_GAIN", 1.0)
    with pytest.raises(InputError, match="differ"):
        plmforge.export(classifier, out="exported")
    assert not list(Path().iterdir())

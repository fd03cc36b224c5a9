"""Folders saved by each format version keep opening. Never regenerate them."""

import json
from pathlib import Path

import pytest

import plmforge
from plmforge.checkpoints.model import FORMAT_VERSION
from plmforge.checkpoints.seen_rows import was_trained_on
from tests.helpers import BRIEF, make_rows

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_model_predicts_as_it_did_and_trains_on(version):
    folder = STORED / f"version-{version}"
    model = plmforge.load(folder, precision="fp32")
    for text, expected in json.loads(folder.with_suffix(".json").read_text()).items():
        assert model.predict(text) == [pytest.approx(expected, abs=1e-4)]
    texts = [(row["text"],) for row in make_rows(300)]
    assert was_trained_on(model.bundle.private, texts).sum() == model.report["rows"]["train"]
    more = plmforge.train(make_rows(30, ("music",)), model=folder, out="more")
    assert more.labels == [*model.labels, "music"]


def test_a_stored_encoder_fills_masks_as_it_did_and_trains_on(corpus):
    folder = STORED / "version-1-encoder"
    model = plmforge.load(folder, precision="fp32")
    for text, expected in json.loads(folder.with_suffix(".json").read_text()).items():
        assert model.predict(text)[0]["masks"] == [pytest.approx(expected, abs=1e-4)]
    more = plmforge.pretrain(corpus, model=folder, out="more", steps=1, set=BRIEF).report
    assert more["loss_before"] == pytest.approx(model.report["metrics"]["loss"], abs=0.01)


def test_a_stored_compressed_model_predicts_as_it_did_and_trains_on():
    folder = STORED / "version-1-compressed"
    model = plmforge.load(folder)
    assert (model.bundle.precision, model.bundle.fallback.bundle.precision) == ("int8", "int8")
    for text, expected in json.loads(folder.with_suffix(".json").read_text()).items():
        assert model.predict(text) == [pytest.approx(expected, abs=0.02)]
    assert plmforge.train(make_rows(60), model=folder, out="more").labels == model.labels

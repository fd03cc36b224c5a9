"""`predict`, `embed` and `evaluate`, and the files that they write."""

import csv
import json
import random
import tracemalloc
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from pyarrow import parquet
from sklearn import metrics

import plmforge
from plmforge import InputError
from plmforge.tasks.calibration import NEVER, find_threshold, fit_temperature
from tests.helpers import make_rows, sentence, write_csv

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =A1"]


def test_predict_keeps_order_and_columns(classifier):
    rows = [
        {"id": i, "score": "x", "input_label": 0, **row}
        for i, row in enumerate(make_rows(30, seed=1))
    ]
    rows[4]["text"] = " "
    results = plmforge.predict(classifier, rows, top_k=2)
    assert [result["id"] for result in results] == list(range(30))
    assert results.pop(4) == {
        **{
            "id": 4,
            "input_score": "x",
            "input_label": 0,
            "text": " ",
            "input_input_label": "sport",
        },
        **{"label": None, "score": None, "top_k": []},
    }
    for result in results:
        first, second = result["top_k"]
        assert first == {"label": result["input_input_label"], "score": result["score"]}
        assert first["score"] > second["score"] > 0


def test_every_interface_agrees_on_long_texts(classifier, tmp_path):
    rng = random.Random(0)
    rows = make_rows(40, seed=2)
    rows = [row | {"text": f"{sentence(rng, rng.randint(1, 300))} {row['text']}"} for row in rows]
    model = plmforge.load(classifier, precision="fp32")
    one_by_one = [model.predict(row["text"])[0] for row in rows]
    from_file = plmforge.predict(classifier, write_csv(tmp_path / "a.csv", rows), precision="fp32")
    for results in from_file, model.predict(pd.DataFrame(rows)):
        assert [r["label"] for r in results] == [r["label"] for r in one_by_one]
        assert [r["score"] for r in results] == pytest.approx(
            [r["score"] for r in one_by_one], abs=1e-4
        )
    true, predicted = ([row["label"] for row in side] for side in (rows, one_by_one))
    result = plmforge.evaluate(classifier, "a.csv", precision="fp32")
    assert (result["task"], result["count"]) == ("classification", 40)
    assert result["metrics"]["accuracy"] == metrics.accuracy_score(true, predicted)
    assert result["metrics"]["macro_f1"] == metrics.f1_score(true, predicted, average="macro")


def test_text_is_cut_only_when_asked(classifier):
    texts = ["a " * 100 + "soup " * 40, "a " * 100 + "goal " * 40]
    assert [p["label"] for p in plmforge.load(classifier).predict(texts)] == ["food", "sport"]
    first, second = plmforge.load(classifier, max_length=60).predict(texts)
    assert first == pytest.approx(second)


def test_evaluate_counts_unknown_labels_as_mistakes_and_notices_training_rows(classifier, capsys):
    rows = make_rows(40, ("food", "sport", "travel", "music"), seed=3)
    assert plmforge.evaluate(classifier, rows)["metrics"]["accuracy"] == 0.75
    assert "10 of 40 rows have labels that the model lacks: 'music'" in capsys.readouterr().err
    plmforge.evaluate(classifier, make_rows(180))
    trained = plmforge.load(classifier).report["rows"]["train"]
    assert f"trained on the text of {trained} of 180 rows" in capsys.readouterr().err


def test_a_pair_is_never_read_as_one_text(classifier):
    with pytest.raises(InputError, match="single texts"):
        plmforge.load(classifier).predict([("soup", "goal")])


def test_spreadsheets_get_no_formulas(classifier):
    rows = [{"text": text, "=note": "a\x01_x0041_", "number": "-5"} for text in FORMULAS]
    plmforge.predict(classifier, rows, out="out.csv", top_k=2)
    with Path("out.csv").open(newline="") as file:
        written = list(csv.DictReader(file))
    assert [row["text"] for row in written] == [f"'{text}" for text in FORMULAS]
    assert list(written[0])[:6] == ["text", "'=note", "number", "label", "score", "label_1"]
    assert written[0]["number"] == "-5"

    plmforge.predict(classifier, rows, out="out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for column in "ABCD" for cell in sheet[column]} == {"s"}
    again = plmforge.predict(classifier, "out.xlsx")
    assert [{key: row[key] for key in rows[0]} for row in again] == rows


def test_parquet_keeps_types_and_late_columns(classifier):
    rows = [{"text": "", "day": date(2024, 1, 2), "mixed": 1}] * 4200
    rows += [{"text": "soup", "late": 1.5, "mixed": "one"}]
    plmforge.predict(classifier, rows, out="out.parquet", top_k=1)
    first, *_, last = parquet.read_table("out.parquet").to_pylist()
    assert (first["day"], first["late"], first["mixed"], first["label"]) == (
        date(2024, 1, 2),
        None,
        "1",
        None,
    )
    assert (last["late"], last["mixed"], last["top_k"][0]["label"]) == (1.5, "one", "food")


def test_json_output_is_valid_whatever_came_in(classifier):
    Path("in.jsonl").write_text('{"text": "soup \\ud800", "x": NaN, "y": 1e999}\n' * 2)
    plmforge.predict(classifier, "in.jsonl", out="out.json")
    [row, _] = json.loads(Path("out.json").read_text(), parse_constant=pytest.fail)
    assert (row["text"], row["x"], row["y"]) == ("soup \ud800", None, None)


def test_output_files_are_whole_or_absent(classifier, tmp_path):
    source = write_csv(tmp_path / "a.csv", make_rows(5)).read_text()
    with pytest.raises(InputError, match="--overwrite"):
        plmforge.predict(classifier, "a.csv", out="a.csv")
    with pytest.raises(InputError, match="does not fit xlsx"):
        plmforge.predict(classifier, ["a " * 20_000], out="b.xlsx")
    with pytest.raises(InputError, match="row 2"):
        plmforge.predict(classifier, [{"text": "a"}, {"text": ["b"]}], out="a.csv", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]
    assert Path("a.csv").read_text() == source


def test_predict_holds_no_more_rows_for_a_larger_file(classifier, tmp_path):
    peaks = []
    for count in 8200, 33_000:
        write_csv(tmp_path / "a.csv", [{"text": "soup", "note": "x" * 200}] * count)
        tracemalloc.start()
        plmforge.predict(classifier, "a.csv", out=f"{count}.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(Path(f"{count}.jsonl").read_text().splitlines()) == count
    assert peaks[1] < 1.2 * peaks[0]


def test_embed(base):
    texts = ["soup", "", "the old train was good"]
    vectors = plmforge.embed(base, text=texts)
    tokens = plmforge.load(base).embed(texts, pooling="none")
    assert (vectors.dtype, [len(t) for t in tokens]) == (np.float32, [3, 2, 7])
    np.testing.assert_allclose(vectors, [t.mean(0) for t in tokens], atol=1e-5)
    plmforge.embed(base, texts, out="vectors.npy")
    np.testing.assert_array_equal(np.load("vectors.npy"), vectors)
    assert plmforge.load(base).embed([]).shape == (0, 64)


def test_the_temperature_is_recovered():
    import torch

    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 5)
    true = torch.multinomial(logits.softmax(1), 1)[:, 0].numpy()
    assert fit_temperature(logits * 3, true)[0] == pytest.approx(3, rel=0.03)
    # Four right answers are no reason to be certain: the rule of succession gives 5 in 6.
    sure = torch.tensor([[4.0, 0.0]] * 4)
    temperature, _ = fit_temperature(sure, np.zeros(4, int))
    assert (sure / temperature).softmax(1)[0, 0] == pytest.approx(5 / 6, abs=1e-3)


def test_the_threshold_usually_holds_on_new_rows():
    precisions = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        confidence = rng.uniform(0.5, 1, 1000)
        threshold = find_threshold(confidence, rng.random(1000) < confidence, 0.9)
        precisions.append((threshold + 1) / 2)  # The true precision from that score up.
    assert np.quantile(precisions, 0.3) > 0.9
    assert np.median(precisions) < 0.92
    assert find_threshold(np.ones(100), np.arange(100) < 80, 0.9) == NEVER

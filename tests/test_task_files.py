"""The task that a file shows, and its answers in the spellings that people use."""

import json
from pathlib import Path

import pytest

import plmforge
from plmforge import InputError
from plmforge.text.columns import Columns
from plmforge.text.duplicates import row_hashes
from plmforge.text.examples import read_examples
from tests.helpers import make_rows
from tests.task_rows import task_rows


def read(data, kind=None):
    return read_examples(data, Columns(), kind=kind)


def labelled(cells, name="label"):
    return [
        {"text": row["text"], name: c} for row, c in zip(make_rows(len(cells)), cells, strict=True)
    ]


@pytest.mark.parametrize("joined", [["a", "b"], "a,b", "a; b", "a|b", "['a', 'b']", '["a","b"]'])
def test_several_labels(joined):
    examples = read(labelled(["a", "b", joined, ""] * 3))
    assert (examples.kind, examples.labels[:4]) == ("multilabel", [["a"], ["b"], ["a", "b"], []])


def test_a_column_for_each_label():
    rows = [
        {"text": row["text"], "a": i % 2, "b": "TRUE" if i % 3 else ""}
        for i, row in enumerate(make_rows(9))
    ]
    assert read(rows).labels[:3] == [[], ["a", "b"], ["b"]]


def test_a_comma_inside_a_class_is_not_a_list():
    assert read(labelled(["Arts, crafts", "Sport", "Food, drink"] * 5)).kind == "classification"


@pytest.mark.parametrize(
    "spell",
    [
        float,
        str,
        lambda x: str(x).replace(".", ","),
        "{:,}".format,
        lambda x: f"{x:_}".replace(".", ",").replace("_", "."),
    ],
)
@pytest.mark.parametrize("name", ["label", "Price"])
def test_measurements(spell, name):
    values = [i * 97.25 - 300 for i in range(40)]
    examples = read(labelled([spell(value) for value in values], name))
    assert (examples.kind, examples.labels) == ("regression", values)


@pytest.mark.parametrize(
    ("cell", "cause"), [("1,250", "thousands or decimals"), ("high", "not a number")]
)
def test_a_doubtful_number_is_named(cell, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        read(labelled(["3", cell, "7"]), "regression")


@pytest.mark.parametrize("answers", [(2, 0), ("3", "1"), ("C", "a"), ("Blue", "red")])
@pytest.mark.parametrize("listed", [False, True])
def test_choices(answers, listed):
    choices = ["red", "green", "blue"]
    cells = (
        {"options": choices} if listed else {f"Choice {i + 1}": c for i, c in enumerate(choices)}
    )
    examples = read([{"question": "Which one?", **cells, "answer": answer} for answer in answers])
    assert (examples.kind, examples.labels) == ("choice", [2, 0])
    assert examples.texts[0] == ("Which one?", "", *choices)


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (("anchor", "positive", "negative"), "embedding"),
        (("question", "answer"), "embedding"),
        (("sentence1", "sentence2"), "embedding"),
    ],
)
def test_pairs_without_labels(names, kind):
    sides = zip(*(make_rows(30, seed=seed) for seed in range(len(names))), strict=True)
    examples = read(
        [{name: row["text"] for name, row in zip(names, rows, strict=True)} for rows in sides]
    )
    assert (examples.kind, len(examples.texts[0])) == (kind, len(names))


@pytest.fixture
def collection():
    rows = task_rows("embedding", 60)
    Path("c/qrels").mkdir(parents=True)
    for name, key in ("corpus", "positive"), ("queries", "query"):
        lines = (
            json.dumps({"_id": f"{name[0]}{i}", "text": row[key]}) for i, row in enumerate(rows)
        )
        Path(f"c/{name}.jsonl").write_text("\n".join(lines))
    judged = "".join(f"q{i}\tc{i}\t1\n" for i in range(20))
    Path("c/qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    return rows


def test_a_collection_is_searched_whole(collection, trained):
    model = plmforge.load(trained("embedding"))
    queries, documents = (
        model.embed([row[key] for row in collection]) for key in ("query", "positive")
    )
    ranks = (-queries[:20] @ documents.T).argsort(1).argsort(1).diagonal()
    for data in "c", "c/qrels/test.tsv":
        found = plmforge.evaluate(trained("embedding"), data)["metrics"]
        assert found["mrr@10"] == pytest.approx(((ranks < 10) / (ranks + 1)).mean(), abs=0.01)
    assert 400 <= plmforge.evaluate(trained("rerank"), "c")["count"] <= 420


def test_rows_of_one_query_stay_on_one_side(base):
    rows = task_rows("rerank", 200)
    report = plmforge.train(rows, model=base, out="model", epochs=0).report
    held = plmforge.load("model").bundle.private["dev_rows"]
    salt = bytes(plmforge.load("model").bundle.private["salt"].tolist())
    sides = row_hashes([(row["query"], row["document"]) for row in rows], salt)
    dev = {row["query"] for row, digest in zip(rows, sides, strict=True) if digest in held}
    assert report["rows"]["dev"] == sum(row["query"] in dev for row in rows)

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


@pytest.mark.parametrize(
    "beside",
    [
        lambda i: {"option1": i * 3, "option2": i * 7},
        lambda i: {"options": f"plan {i}"},
        lambda i: {"title": f"Item{i}", "positive": i % 2},
    ],
)
def test_side_columns_leave_a_classifiers_file_alone(beside):
    rows = [row | {"label": i % 2} | beside(i) for i, row in enumerate(make_rows(30))]
    assert read(rows).kind == "classification"


def test_a_table_whose_classes_look_like_tags():
    lines = (f"{i}\t{row['text']}\t{'OS'[i % 2]}\n" for i, row in enumerate(make_rows(30)))
    Path("a.tsv").write_text("id\ttext\tlabel\n" + "".join(lines))
    assert read("a.tsv").kind == "classification"


def test_regression_learns_the_column_that_showed_the_task():
    rows = [
        row | {"score": i}
        for i, row in enumerate(labelled([i / 8 for i in range(40)], "sentiment"))
    ]
    assert read(rows).columns.label == "sentiment"


def test_labels_that_never_occur_alone():
    assert read(labelled(["a;b", "b;c", "a;c"] * 5, "labels")).kind == "multilabel"


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (
            [r | {"a": i % 2, "b": 2 * (i == 4)} for i, r in enumerate(labelled([""] * 30, "x"))],
            "row 5: 'b' is '2'",
        ),
        (
            [row | {"entities": [[0, 1, "X"]]} for row in make_rows(9)],
            "both classes .* and entities",
        ),
        (
            [r | {"input_label": 1} for r in labelled([i / 8 for i in range(40)])],
            "predict's output",
        ),
        ([{"question": "What?", "context": "a party", "answer": "art"}], "not in its context"),
    ],
)
def test_what_is_unclear_is_refused(rows, cause):
    with pytest.raises(InputError, match=cause):
        read(rows)


def test_names_of_columns_in_any_case():
    [spans] = read(
        [{"Question": "Who?", "Context": "Ann met Ann", "Answer": "Ann", "Answer_Start": 8}]
    ).labels
    assert spans == [(8, 11)]
    assert read([{"Tokens": '["Ann", "ran"]', "Tags": '["B-PER", "O"]'}]).texts == [("Ann ran",)]


@pytest.mark.parametrize(
    "content",
    [
        "# sent_id = s-1\n# text = Plan B\nto O\nRome B-LOC\n\n# id = 3\nOslo B-LOC\n",
        "1\tto\tO\n2\tRome\tB-LOC\n\n1\tOslo\tB-LOC\n",
        "sentence\tword\ttag\n0\tto\tO\n0\tRome\tB-LOC\n1\tOslo\tB-LOC\n",
    ],
)
def test_conll_with_comments_numbers_or_a_heading(content):
    Path("a.conll").write_text(content)
    examples = read("a.conll")
    assert examples.texts == [("to Rome",), ("Oslo",)]
    assert examples.labels == [[(3, 7, "LOC")], [(0, 4, "LOC")]]


def test_predict_reads_the_text_and_not_its_tokens(trained):
    row = {"text": "(soup), a", "tokens": ["(", "soup", ")", ",", "a"], "tags": ["O"] * 5}
    [found] = plmforge.predict(trained("ner"), [row])
    assert (1, 5) in [(entity["start"], entity["end"]) for entity in found["entities"]]
    triple = {"query": "good a", "positive": "soup", "negative": "goal"}
    assert plmforge.predict(trained("rerank"), [triple])[0]["score"] > 0


def test_missing_numbers_and_other_forms_of_characters():
    assert read(labelled(["1.5", "NA", "NaN", "２．５"]), "regression").labels == [1.5, 2.5]
    row = {"question": "Where?", "context": "in Zu\u0308rich", "answer": "Zürich"}
    assert read([row]).labels == [[(3, 10)]]

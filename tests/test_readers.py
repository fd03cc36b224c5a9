"""Files as people save them."""

import csv
import gzip
import io
import json
import random
import unicodedata
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from plmforge import InputError
from plmforge.text.cells import class_ids, find_classes
from plmforge.text.columns import Columns
from plmforge.text.examples import open_texts, read_examples, texts_of
from plmforge.text.readers import json_rows, source
from plmforge.text.tables import open_table

ROWS = [
    ("The café charged £5, twice", "billing"),
    ('She said "no"; then she left', "NA"),
    ("NA", "None"),
    ("null", "007"),
    ("two\nlines, naïve señor", "null"),
    ("007", "billing"),
]
DICTS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows([header, *rows])
    return buffer.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def as_parquet():
    parquet.write_table(pa.Table.from_pylist(DICTS), buffer := io.BytesIO())
    return buffer.getvalue()


def save(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(data, **columns):
    examples = read_examples(data, Columns(**columns))
    return [(*text, label) for text, label in zip(examples.texts, examples.labels, strict=True)]


JSON_LINES = "".join(json.dumps(row) + "\n" for row in DICTS)
FILES = {
    "clean.csv": delimited(),
    "semicolons.csv": delimited(delimiter=";"),
    "pipes.csv": delimited(delimiter="|"),
    "tabs.tsv": delimited(delimiter="\t"),
    "tabs-misnamed.csv": delimited(delimiter="\t"),
    "all-quoted.CSV": delimited(quoting=csv.QUOTE_ALL),
    "no-extension": delimited(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "decomposed.csv": unicodedata.normalize("NFD", delimited()).replace(" ", "\xa0"),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "cr.csv": delimited().replace("\n", "\r"),
    "utf16.txt": delimited(delimiter="\t").encode("utf-16"),
    "utf16be.csv": ("\ufeff" + delimited()).encode("utf-16-be"),
    "windows.csv": delimited().encode("cp1252"),
    "blank-rows.csv": "\n\n" + delimited([ROWS[0], (), ("", ""), *ROWS[1:], (" ", "")]),
    "title.csv": "Support tickets\n\n" + delimited(),
    "padded-title.csv": "Support tickets;\n;\n" + delimited(delimiter=";"),
    "wide-title.csv": "Support tickets, March\n" + delimited(),
    "separator-hint.csv": "sep=;\n" + delimited(delimiter=";"),
    "capitals.csv": delimited(header=(" Text", "LABEL ")),
    "other-names.csv": delimited(header=("Message", "Category")),
    "index.csv": delimited([(i, *row) for i, row in enumerate(ROWS)], ("", "text", "label")),
    "trailing.csv": delimited([(*row, "") for row in ROWS], ("text", "label", "")),
    "joined.csv": delimited(ROWS[:2]) + delimited(ROWS[2:]),
    "lines.jsonl": JSON_LINES.replace("}\n", "}\r\n\n"),
    "lines.json": JSON_LINES.replace('"text"', '"Text"', 2),
    "array.json": json.dumps(DICTS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1, "data": DICTS}),
    "columns.json": pd.DataFrame(DICTS).to_json(),
    "split.json": pd.DataFrame(DICTS).to_json(orient="split"),
    "index.json": pd.DataFrame(DICTS).to_json(orient="index"),
    "table.parquet": as_parquet(),
    "sheet.xlsx": workbook([["Read me"]], [["Tickets"], [], ["Text", "Label"], *ROWS, []]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(name):
    assert read(save(name, FILES[name])) == ROWS
    assert read(save(f"{name}.gz", gzip.compress(Path(name).read_bytes()))) == ROWS


@pytest.mark.parametrize(
    "data",
    [
        DICTS,
        iter(DICTS),
        pd.DataFrame(DICTS),
        pa.Table.from_pylist(DICTS),
        pd.DataFrame(DICTS).to_dict("list"),
    ],
)
def test_python_data(data):
    assert read(data) == ROWS


def test_several_files():
    assert read([save(name, FILES[name]) for name in ("capitals.csv", "array.json")]) == ROWS * 2


def test_a_folder_for_each_class():
    for index, (text, label) in enumerate(ROWS):
        Path("data", label).mkdir(parents=True, exist_ok=True)
        save(f"data/{label}/{index}.txt", text.encode("cp1252" if index else "utf-16"))
    save("data/billing/.DS_Store", b"\0\1")
    assert sorted(read("data")) == sorted(ROWS)


def test_text_files():
    labelled = save("a.txt", "__label__food soup, hot\nthe goal __label__sport\n")
    assert read(labelled) == [("soup, hot", "food"), ("the goal", "sport")]
    lines = open_table(save("b.txt", 'one, two\n\n"three\n\n'))
    assert [row["text"] for _, row in lines] == ["one, two", "", '"three']


def test_one_column_keeps_its_commas():
    table = open_table(save("a.csv", 'text\nhello, you\n"a, b"\n""\n\ntext\n\n'))
    assert [row["text"] for _, row in table] == ["hello, you", "a, b", "", "", "text"]


@pytest.mark.parametrize("fifth", ["five", 'five"', '"five" he said'])
def test_a_stray_quote_in_a_tsv_is_a_character(fifth):
    rows = [(text, "a") for text in ["one", '"two', "three", "four", fifth, "six"]]
    content = "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *rows])
    assert read(save("a.tsv", content)) == rows


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_survive_the_round_trip(seed):
    rng = random.Random(seed)
    pieces = [*",;|\"\n\t' ", "word", "é", "Ã©", "日本", "🙂", "text", "label", "€", "—"]
    rows = [
        ("x" + "".join(rng.choices(pieces, k=rng.randint(0, 8))) + "y", rng.choice(["text", "b"]))
        for _ in range(rng.randint(1, 30))
    ]
    assert read(save("a.csv", delimited(rows, delimiter=rng.choice(",;\t|")))) == rows
    dicts = [{"text": text, "label": label} for text, label in rows]
    assert read(save("a.json", json.dumps(dicts, ensure_ascii=False))) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_block_edges_do_not_matter(monkeypatch, encoding):
    rows = [("plain words only", "a")] * 20 + ROWS * 5
    dicts = [{"text": text, "label": label} for text, label in rows]
    for size in range(200, 240, 2):
        monkeypatch.setattr(source, "BLOCK_BYTES", size)
        monkeypatch.setattr(json_rows, "BLOCK_BYTES", size // 7)
        assert read(save("a.csv", delimited(rows).encode(encoding))) == rows
        assert read(save("a.json", json.dumps(dicts, ensure_ascii=False).encode(encoding))) == rows


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("昨日、駅でカードをなくしました。再発行をお願いします。", "cp932"),
        ("Я потерял свою карту", "cp1251"),
    ],
)
def test_other_regions_of_windows(text, encoding):
    rows = [(text, "a")] * 5
    assert read(save("a.csv", delimited(rows).encode(encoding))) == rows


def test_labels_that_differ_in_spelling_are_one_class(capsys):
    rows = [
        {"text": "a", "label": label}
        for label in ("Spam", "spam ", "spam", 1, 1.0, "1.0", "01", "spam.")
    ]
    labels = read_examples(rows, Columns()).labels
    classes = find_classes(labels)
    assert classes == ["01", "1", "spam"]
    assert class_ids(labels, classes).tolist() == [2, 2, 2, 1, 1, 1, 0, 2]
    assert "Labels 'spam', 'Spam', 'spam.' are one class" in capsys.readouterr().err


def test_empty_texts_and_labels_are_counted(capsys):
    assert read(save("a.csv", "text,label\nx,a\n,a\ny,\nz\n")) == [("x", "a")]
    told = capsys.readouterr().err
    assert "1 of 4 rows for an empty text, first at line 3" in told
    assert "2 of 4 rows for an empty label, first at line 4" in told


def test_columns_are_found_by_content_or_asked_for():
    rows = [
        {"nr": i, "Anliegen": f"meine Karte {i} ist weg", "Team": "ab"[i % 2]} for i in range(30)
    ]
    assert read(rows)[1] == ("meine Karte 1 ist weg", "b")
    rows = [
        row | {"Stufe": row["nr"] % 3, "Betreff": f"zu Karte Nummer {row['nr']}"} for row in rows
    ]
    with pytest.raises(InputError, match=r"--text-column.*'Anliegen'"):
        read(rows)
    with pytest.raises(InputError, match="--label-column"):
        read(rows, text=("anliegen",))
    with pytest.raises(InputError, match="Did you mean 'Stufe'"):
        read(rows, text=("Anliegen",), label="Stuffe")
    joined = read(rows, text=("Betreff", "Anliegen"), label="stufe")
    assert joined[2] == ("zu Karte Nummer 2\nmeine Karte 2 ist weg", "2")


@pytest.mark.parametrize(
    "names", [("text", "Text Pair"), ("premise", "hypothesis"), ("Sentence1", "Sentence2")]
)
def test_pairs_are_found(names):
    assert read([{names[1]: "b", names[0]: "a", "label": "c"}]) == [("a", "b", "c")]


BAD_FILES = {
    "empty.csv": ("", "no rows"),
    "header.csv": ("text,label\n", "no rows"),
    "commas.csv": ("text,label\nfine,a\nnot, fine,b\n", "line 3: 3 fields"),
    "quote.csv": ('text,label\n"a, b",a\n"never closes,b\nlost,a\n', "line 3: a quoted field"),
    "twice.csv": ("text,Text,label\na,b,c\n", "two columns"),
    "headerless.csv": (
        "where is my card,a\nit was very late,b\nI want it now,a\n" * 5,
        "lack a header",
    ),
    "unlabelled.txt": ("some text\nmore text\n", "no labels"),
    "binary.csv": (random.Random(0).randbytes(5000), "is not text"),
    "mixed.csv": (("text,label\n" + "é,a\n" * 500_000).encode() + b"\xe9,a\n", "mixes encodings"),
    "cut.csv.gz": (gzip.compress(delimited().encode())[:-20], "cannot be read"),
    "cut.parquet": (as_parquet()[:-20], "cannot be read"),
    "cut.xlsx": (workbook([["text"]])[:-50], "cannot be read"),
    "broken.jsonl": (JSON_LINES + "{text: 1}\n" + JSON_LINES, "line 7: not valid JSON"),
    "cut.json": (json.dumps(DICTS)[:-1], "never closes"),
    "numbers.json": ("[1, 2]", "must be an object"),
    "list.jsonl": (
        '{"text": "a", "label": "b"}\n{"text": "a", "label": ["b"]}',
        "line 2: .* collection",
    ),
    "deep.jsonl": ('{"text": ' + "[" * 101 + "]" * 101 + "}", "limit of 100 levels"),
    "deeper.json": ("[" * 1_000_000, "limit of 100 levels"),
    "field.csv": ("text,label\n" + "a" * 10_000_001 + ",b\n", "line 2: a field is over the limit"),
    "field.jsonl": (json.dumps({"text": "a" * 10_000_001}), "line 1: a field is over the limit"),
    "line.csv.gz": (gzip.compress(b"a" * 50_000_000, 1), "line 1: over the limit"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_get_a_message_with_the_name_and_the_cause(name):
    content, cause = BAD_FILES[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(save(name, content))


def texts(name, content):
    table, columns = open_texts(save(name, content), Columns(), None)
    return [text for _, (text,) in texts_of(table, columns)]


@pytest.mark.parametrize("word", ["question", "Text"])
def test_a_line_of_a_text_file_is_never_a_header(word):
    lines = ["my card is lost", "where is my money", "", word, "how do I pay"]
    assert texts("a.txt", "\n".join(lines)) == texts("no-extension", "\n".join(lines)) == lines


@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
@pytest.mark.parametrize("label", ["y", "question"])
def test_a_label_spelt_like_a_column_is_not_a_header(end, label):
    rows = [(f"this is row number {i}", [label, "n"][i % 2]) for i in range(30)]
    assert read(save("a.csv", delimited(rows, ("msg", "kind")).replace("\n", end))) == rows


@pytest.mark.parametrize("separator", "\t,")
def test_two_stray_quotes_do_not_merge_the_rows_between_them(separator):
    rows = [({1: '"opens here', 20: 'a screen of 15"'}.get(i, f"row {i}"), "a") for i in range(30)]
    lines = [separator.join(row) for row in [("text", "label"), *rows, ("The end",)]]
    assert read(save("a.csv", "\n".join(lines))) == rows


def test_titles_totals_and_spreadsheet_errors_make_no_classes(capsys):
    rows = [(f"this is row number {i}", "ab"[i % 2]) for i in range(30)]
    table = delimited([*rows, ("a failed look-up", "#N/A"), ("Total", "31")], ("Message", "Dept"))
    assert read(save("a.csv", f"Exported,2024-01-31\n{table}")) == rows
    assert "above the header" in capsys.readouterr().err
    assert find_classes(["pos", "pos", "pos\u200b"]) == ["pos"]


def test_clean_files_are_read_without_a_word(capsys):
    rows = [("\x1b[31mfail\x1b[0m", "a")] * 9
    assert read(save("a.csv", delimited(rows))) == read(save("a", delimited(rows))) == rows
    assert capsys.readouterr().err == ""


def test_a_table_without_an_extension_may_have_long_fields():
    long = "word, " * 5000 + "end"
    assert texts("piped", delimited([(1, long)] * 3, ("id", "text"))) == [long] * 3


def test_a_folder_of_splits_is_not_a_folder_of_classes():
    for folder in "train/a", "train/b", "test/a", "elsewhere":
        Path("data", folder).mkdir(parents=True)
        save(f"data/{folder}/1.txt", folder)
    with pytest.raises(InputError, match="splits"):
        read("data")
    Path("data/train/c").symlink_to(Path("data/elsewhere").resolve())
    assert read("data/train") == [("train/a", "a"), ("train/b", "b"), ("elsewhere", "c")]


def test_a_likely_name_yields_to_content(capsys):
    rows = [
        {"ticket": f"my card {i} is gone", "comment": "checked", "label": "a"} for i in range(30)
    ]
    assert read(rows)[0] == ("my card 0 is gone", "a")
    read([row | {"body": f"and it was number {i}"} for i, row in enumerate(rows)])
    assert "not read: 'ticket'" in capsys.readouterr().err


def test_predictions_are_not_taken_for_true_labels():
    with pytest.raises(InputError, match="input_label"):
        read([{"text": "a", "input_label": "b", "label": "c", "score": 1}])

"""Entities and answers as places in the user's own text."""

import itertools
import json
import random
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import plmforge
from plmforge import InputError
from plmforge.checkpoints.model import TaskConfig
from plmforge.tasks.tagging import Tagging, tag_names
from plmforge.text.columns import Columns
from plmforge.text.examples import given_texts, read_examples
from plmforge.text.tokenizer import SubwordTokenizer, start_and_end
from plmforge.text.windows import tokenize
from tests.helpers import open_network, sentence, write_csv

TASK = Tagging(TaskConfig(kind="ner", labels=tag_names(["X", "Y"])))
KOREAN = unicodedata.normalize("NFD", "서울")
ODD = [
    ("Wait…… Paris is near", "Paris"),
    ("😀Paris😀 and 👩‍👩‍👧 Rome", "Paris"),
    (f"{KOREAN} {KOREAN}에서 Paris", "Paris"),
    (f"  in {KOREAN}에서", KOREAN),
    ("a cafe\u0301 in New\xa0York.", "cafe\u0301"),
    ("a cafe\u0301 in New\xa0York.", "New\xa0York"),
    ("(Paris), then\n\tRome", "Rome"),
    ("我在北京工作", "北京"),
]


def vocabulary(kind):
    texts, specials = [unicodedata.normalize("NFC", t) for t, _ in ODD], ["[UNK]", "[CLS]", "[SEP]"]
    if kind == "wordpiece":
        backend = tokenizers.BertWordPieceTokenizer()
    elif kind == "bytes":
        backend = tokenizers.ByteLevelBPETokenizer()
    else:
        backend = tokenizers.SentencePieceBPETokenizer(unk_token="[UNK]")
    backend.train_from_iterator(
        texts, min_frequency=3, special_tokens=specials, show_progress=False
    )
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.post_processor = start_and_end(backend, "[CLS]", "[SEP]")
    return SubwordTokenizer(backend)


def perfectly_tagged(model, texts, truths):
    encoded = TASK.encode(model, texts)
    outputs = TASK.targets(encoded, truths).wanted * 9.0
    found = TASK.predictions(outputs, encoded, None)
    return [[(e["start"], e["end"], e["label"]) for e in row["entities"]] for row in found]


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "pieces"])
def test_offsets_are_those_of_the_original_text(base, kind):
    model = replace(open_network(base)[0], tokenizer=vocabulary(kind))
    truths = [[(text.index(name), text.index(name) + len(name), "X")] for text, name in ODD]
    assert perfectly_tagged(model, given_texts([t for t, _ in ODD], None, "ner"), truths) == truths


def test_words_and_their_text_give_the_same_ids():
    rows = [{"tokens": ["in", "Paris"]}, {"tokens": "in Paris"}]
    texts = tokenize(vocabulary("bytes"), given_texts(rows, None, "ner"), 32, located=True)
    first, second = np.split(texts.ids, 2)
    assert (
        first.tolist()
        == second.tolist()
        == tokenize(vocabulary("bytes"), [("in Paris",)], 32).ids.tolist()
    )


@pytest.mark.parametrize("seed", range(6))
def test_each_entity_of_a_long_text_is_found_once(base, seed):
    rng, model, text, spans = random.Random(seed), open_network(base)[0], "", []
    model.config = model.config.but(window=rng.randint(12, 48), overlap=rng.randint(1, 20))
    while len(text) < 9000:
        name = " ".join(rng.choices(["soup", "Zürich", "x1y2"], k=rng.randint(1, 4)))
        spans.append((len(text), len(text) + len(name), rng.choice("XY")))
        text += f"{name} {sentence(rng, rng.randint(0, 5))} "
    assert perfectly_tagged(model, [("a",), (text,), ("",)], [[], spans, []]) == [[], spans, []]


def test_a_model_finds_an_entity_at_token_2000_and_recall_counts_it(trained):
    filler = sentence(random.Random(0), 2000)
    texts = [
        f"{filler[:cut].rpartition(' ')[0]} goal ticket {filler[:300]}"
        for cut in [*range(90, 220, 7), 10**6]
    ]
    found = plmforge.load(trained("ner")).predict(texts)
    assert all([e["text"] for e in row["entities"]][:1] == ["goal ticket"] for row in found)
    assert all(sum(e["label"] == "GAME" for e in row["entities"]) == 1 for row in found)
    rows = [
        {"text": text, "entities": row["entities"][:1]}
        for text, row in zip(texts, found, strict=True)
    ]
    assert plmforge.evaluate(trained("ner"), rows)["metrics"]["recall"] == 1
    assert plmforge.evaluate(trained("ner"), rows[-1:], max_length=40)["metrics"]["recall"] == 0


@pytest.mark.parametrize("seed", range(10))
def test_decoding_takes_the_best_valid_sequence(base, seed):
    outputs, tags = np.random.default_rng(seed).normal(size=(6, 5)), TASK.config.labels

    def is_valid(path):
        return all(b[0] != "I" or a[1:] == b[1:] for a, b in itertools.pairwise(["O", *path]))

    paths = filter(is_valid, itertools.product(tags, repeat=4))
    best = max(paths, key=lambda path: outputs[range(1, 5), [*map(tags.index, path)]].sum())
    [expected] = read_examples([{"tokens": [*"aaaa"], "tags": best}], Columns(), kind="ner").labels
    [found] = TASK.predictions(outputs, TASK.encode(open_network(base)[0], [("a a a a",)]), None)
    assert [(e["start"], e["end"], e["label"]) for e in found["entities"]] == expected


WORDS, TEXT = ["Ann", "Lee", "Bo", "in", "Rome"], "Ann Lee Bo in Rome"
SPANS = [(0, 7, "PER"), (8, 10, "PER"), (14, 18, "LOC")]
SCHEMES = {
    "IOB1": "I-PER I-PER B-PER O I-LOC",
    "BIO": "B-PER I-PER B-PER O B-LOC",
    "BIOES": "B-PER E-PER S-PER O S-LOC",
    "BILOU": "B-PER L-PER U-PER O U-LOC",
}
STUDIO = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [name]} for a, b, name in SPANS]
FILES = {
    **{
        f"{name}.conll": "".join(f"{w}\t{t}\n" for w, t in zip(WORDS, tags.split(), strict=True))
        for name, tags in SCHEMES.items()
    },
    "2003.txt": "-DOCSTART- -X- O O\n\n"
    + "".join(f"{w} NN I-NP {t}\r\n" for w, t in zip(WORDS, SCHEMES["IOB1"].split(), strict=True))
    + "\n"
    + "it NN O O\n" * 9,
    "hub.jsonl": {"tokens": WORDS, "ner_tags": SCHEMES["BIO"].split()},
    "doccano.jsonl": {"text": TEXT, "label": SPANS},
    "relations.jsonl": {
        "text": TEXT,
        "entities": [{"start_offset": a, "end_offset": b, "label": n} for a, b, n in SPANS],
    },
    "spacy.json": [[TEXT, {"entities": SPANS}]],
    "spacy.jsonl": [TEXT, {"entities": SPANS}],
    "prodigy.jsonl": {
        "text": TEXT,
        "spans": [{"start": a, "end": b, "label": n} for a, b, n in SPANS],
    },
    "studio.json": [
        {"data": {"text": TEXT}, "annotations": [{"result": [{"value": v} for v in STUDIO]}]}
    ],
    "studio-min.json": [{"text": TEXT, "label": STUDIO}],
    "loose.jsonl": {"text": TEXT, "entities": [(0, 8, "PER"), (8, 10, "PER"), (13, 18, "LOC")]},
    "cells.csv": f'text,entities\n{TEXT},"{SPANS}"\n',
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_spans(name):
    content = FILES[name]
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    examples = read_examples(name, Columns(), kind=None)
    assert (examples.kind, examples.texts[0], examples.labels[0]) == ("ner", (TEXT,), SPANS)


def test_offsets_counted_by_a_browser():
    row = {
        "text": "😀😀 Rome",
        "label": [{"start": 5, "end": 9, "text": "Rome", "labels": ["LOC"]}],
    }
    assert read_examples([row], Columns(), kind=None).labels == [[(3, 7, "LOC")]]


GOOD = {"text": TEXT, "entities": SPANS}
ASKED = {"question": "Where?", "context": TEXT, "answer": "Rome"}


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (GOOD, {"entities": [(0, 7, "PER"), (4, 10, "ORG")]}, "'Ann Lee'.* and 'Lee Bo'.* overlap"),
        (GOOD, {"entities": [(14, 40, "LOC")]}, "outside a text"),
        (GOOD, {"entities": [{"start": 1}]}, "not a span"),
        (GOOD, {"entities": [STUDIO[0] | {"start": 2}]}, "'Ann Lee' is not at"),
        (FILES["hub.jsonl"], {"ner_tags": ["O"]}, "5 words and 1 tags"),
        (FILES["hub.jsonl"], {"ner_tags": [*"OOOO", "LOC"]}, "'LOC' is not a tag"),
        (ASKED, {"answer": "Paris"}, "'Paris' is not in its context"),
    ],
)
def test_a_bad_row_is_named(good, bad, cause):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, [good, good | bad, good])))
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{cause}"):
        read_examples("a.jsonl", Columns(), kind=None)


@pytest.mark.parametrize("line", ["Rome\tX-LOC", "Rome\tB-", "Rome"])
def test_a_broken_tag_is_named(line):
    Path("a.conll").write_text(f"in\tO\n\nto\tO\n{line}\n")
    with pytest.raises(InputError, match=r"a\.conll, line 4"):
        read_examples("a.conll", Columns(), kind=None)


def test_every_format_gives_the_same_answers(tmp_path):
    answers = [{"text": "Rome", "answer_start": 14}]
    asked = [{"question": "Where?", "answers": answers}, {"question": "When?", "answers": []}]
    squad = {"data": [{"title": "T", "paragraphs": [{"context": TEXT, "qas": asked}]}]}
    Path("squad.json").write_text(json.dumps(squad))
    hub = [
        row | {"context": TEXT, "answers": {k: [a[k] for a in row["answers"]] for k in answers[0]}}
        for row in asked
    ]
    typed = write_csv(
        tmp_path / "a.csv",
        [ASKED | {"answer": "rome "}, ASKED | {"question": "When?", "answer": ""}],
    )
    for data in "squad.json", hub, typed:
        examples = read_examples(data, Columns(), kind=None)
        assert (examples.kind, examples.labels) == ("qa", [[(14, 18)], []])

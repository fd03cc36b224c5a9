"""The data sets of the tasks beyond classification, split once so that every side sees the same."""

import gzip
import json
import random
from collections import defaultdict
from pathlib import Path

from benchmarks.sets import read_split

SPLITS = ("train", "dev", "test")
MAX_DEV_ROWS = 1000
CANDIDATES = 20
# The most dev and test rows of the tasks whose rows are long.
HELD_OUT = {"qa": (150, 500), "choice": (80, 300)}

Splits = dict[str, list[dict]]


def json_lines(path: Path) -> list[dict]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _tables(folder: Path) -> Splits:
    splits = {split: read_split(folder, split) for split in SPLITS}
    for row in (row for rows in splits.values() for row in rows):
        if "labels" in row:
            row["labels"] = row["labels"].split(",")
        else:
            row["label"] = float(row["label"])
    return splits


def _tagged(folder: Path) -> Splits:
    def sentences(split: str) -> list[dict]:
        text = gzip.decompress((folder / f"{split}.conll.gz").read_bytes()).decode()
        blocks = ([line.split("\t") for line in b.split("\n") if line] for b in text.split("\n\n"))
        return [{"tokens": [w for w, _ in b], "tags": [t for _, t in b]} for b in blocks if b]

    return {split: sentences(split) for split in SPLITS}


def questions(path: Path) -> list[dict]:
    return [
        {
            "title": article["title"],
            "context": paragraph["context"],
            "question": question["question"],
            "answers": question["answers"],
        }
        for article in json.loads(gzip.decompress(path.read_bytes()))["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]


def _by_article(folder: Path, answerable: bool) -> Splits:
    rows = [row for row in questions(folder / "dev.json.gz") if row["answers"] or not answerable]
    titles = sorted({row["title"] for row in rows})
    random.Random(0).shuffle(titles)
    parts = titles[5:], titles[:2], titles[2:5]
    return {s: [r for r in rows if r["title"] in p] for s, p in zip(SPLITS, parts, strict=True)}


def documents(folder: Path) -> dict[str, str]:
    return {row["id"]: row["text"] for row in json_lines(folder / "corpus.jsonl.gz") if row["text"]}


def _judged(folder: Path) -> Splits:
    """Each query with the texts of its relevant documents."""
    texts, relevant = documents(folder), defaultdict(list)
    for row in read_split(folder, "qrels"):
        if row["relevance"] == "1" and row["doc_id"] in texts:
            relevant[row["query_id"]].append(texts[row["doc_id"]])
    queries = json_lines(folder / "queries.jsonl.gz")
    rows = [{"query": q["text"], "relevant": relevant[q["id"]]} for q in queries]
    random.Random(0).shuffle(rows)
    return {"train": rows[90:], "dev": rows[:10], "test": rows[25:75]}


def _pairs(folder: Path) -> Splits:
    return {
        split: [{"query": row["query"], "positive": d} for row in rows for d in row["relevant"]]
        for split, rows in _judged(folder).items()
    }


def _candidates(folder: Path) -> Splits:
    """The documents that TF-IDF ranks first for each query."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = list(documents(folder).values())
    vectorizer = TfidfVectorizer(sublinear_tf=True, stop_words="english")
    matrix = vectorizer.fit_transform(texts)

    def first(query: str) -> list[str]:
        scores = (matrix @ vectorizer.transform([query]).T).toarray()[:, 0]
        return [texts[index] for index in (-scores).argsort(kind="stable")[:CANDIDATES]]

    return {
        split: [
            {"query": row["query"], "document": text, "label": int(text in row["relevant"])}
            for row in rows
            for text in first(row["query"])
        ]
        for split, rows in _judged(folder).items()
    }


def prepare(data: Path, name: str, task: str, work: Path, most: int) -> str:
    """Write the splits as JSON Lines under `work`, with `most` training rows at most."""
    source, _, variant = name.partition(", ")
    folder, target = data / source, work / f"{source}{variant}-{task}-{most}"
    if (target / "test.jsonl").exists():
        return str(target)
    if source == "cranfield":
        splits = {"corpus": [{"text": text} for text in documents(folder).values()]}
        splits |= (_candidates if task == "rerank" else _pairs)(folder)
    elif task == "qa":
        splits = _by_article(folder, answerable=bool(variant))
    elif task == "choice":
        splits = {split: json_lines(folder / f"{split}.jsonl.gz") for split in SPLITS}
    else:
        splits = (_tagged if task == "ner" else _tables)(folder)
    for split, count in zip(
        SPLITS, (most, *HELD_OUT.get(task, (MAX_DEV_ROWS, 10**6))), strict=True
    ):
        rows = splits[split]
        if source == "cranfield":  # A query's rows stay together.
            splits[split] = rows[: count if split == "train" else None]
        else:
            splits[split] = random.Random(0).sample(rows, min(count, len(rows)))
    target.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        (target / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(target)

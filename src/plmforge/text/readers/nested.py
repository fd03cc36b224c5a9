"""Formats that nest their rows: SQuAD, Label Studio, and BEIR's three files."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from plmforge.support.errors import InputError
from plmforge.text.columns import name_key
from plmforge.text.readers.source import Row

Rows = Iterable[tuple[int, Row]]


def squad_rows(articles: Rows) -> Iterator[tuple[int, Row]]:
    questions = (
        {key: question[key] for key in ("id", "question", "answers") if key in question}
        | {"title": article.get("title"), "context": paragraph["context"]}
        for _, article in articles
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    )
    return enumerate(questions, start=1)


def label_studio_rows(tasks: Rows) -> Iterator[tuple[int, Row]]:
    """A task's spans are those of its last finished annotation. Without one, it has no label."""
    for number, (_, task) in enumerate(tasks, start=1):
        done = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
        values = (result.get("value", {}) for each in done[-1:] for result in each["result"])
        spans = [value for value in values if "start" in value and "labels" in value]
        yield number, task["data"] | {"entities": spans if done else None}


def collection_files(path: Path) -> tuple[Path, Path, Path] | None:
    """The corpus, the queries and the judgements, from their folder or from a file of the last."""

    def named(folder: Path, stem: str) -> list[Path]:
        return sorted(folder.glob(f"{stem}.*"))

    is_judgements = path.name.startswith("qrels") or path.parent.name == "qrels"
    folder = path if path.is_dir() else path.parents[path.parent.name == "qrels"]
    corpus, queries = named(folder, "corpus"), named(folder, "queries")
    if not (corpus and queries and (path.is_dir() or is_judgements)):
        return None
    judgements = (
        (named(folder, "qrels") or named(folder / "qrels", "*")) if path.is_dir() else [path]
    )
    if len(judgements) != 1:
        raise InputError(f"{path} has {len(judgements)} files of qrels. Name the one to use.")
    return corpus[0], queries[0], judgements[0]


def _field(row: Row, *names: str) -> Any:
    cells = {name_key(name).strip("_"): cell for name, cell in row.items()}
    if not (present := [name for name in names if name in cells]):
        raise ValueError(f"a row has no {names[0]!r}")
    return cells[present[0]]


def texts_by_id(rows: Rows) -> dict[str, str]:
    def whole(row: Row) -> str:
        title, text = str(row.get("title") or ""), str(_field(row, "text") or "")
        return text if text.startswith(title) else f"{title} {text}"

    return {str(_field(row, "id", "doc_id", "query_id")): whole(row) for _, row in rows}


def judged_rows(
    judgements: Rows, queries: dict[str, str], documents: dict[str, str], name: str
) -> Iterator[tuple[int, Row]]:
    for number, row in judgements:
        query = str(_field(row, "query_id", "qid"))
        document = str(_field(row, "doc_id", "corpus_id", "docid"))
        if query not in queries or document not in documents:
            lost = f"query {query!r}" if query not in queries else f"document {document!r}"
            raise InputError(f"{name}, line {number}: there is no {lost}.")
        relevance = _field(row, "relevance", "score", "label")
        yield number, {"query": queries[query], "document": documents[document], "label": relevance}

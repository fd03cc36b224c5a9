"""`demo`: the main job, on text that every Python has."""

import ast
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from plmforge.inference.model import Model
from plmforge.jobs.train import train
from plmforge.support.atomic import NewFolder, PathLike
from plmforge.support.console import note
from plmforge.text.writers import Output, write_rows

AREAS = {
    "concurrency": "threading queue sched concurrent multiprocessing asyncio/locks asyncio/tasks",
    "dates": "datetime _pydatetime calendar _strptime",
    "email": "email mailbox smtplib imaplib poplib",
    "files": "shutil pathlib tempfile zipfile tarfile glob posixpath genericpath filecmp",
    "graphics": "turtle tkinter/ttk",
    "numbers": "statistics fractions random numbers _pydecimal",
    "web": "http urllib wsgiref html",
}
ROWS_PER_AREA = 120
TEXTS_TO_TRY = [
    "Wait until another worker releases the lock.",
    "Which weekday does the first of March fall on?",
    "Copy a folder and everything in it.",
    "Compute the standard deviation of the measurements.",
]


def demo(
    *,
    out: PathLike = "plmforge-demo",
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Model:
    """Write `docstrings.csv` in `out`, and train `model` beside it."""
    with NewFolder(out, overwrite=overwrite) as folder, folder.publish() as draft:
        rows = docstring_rows()
        write_rows(Output(["text", "label"], rows, ()), draft / "docstrings.csv", overwrite=False)
    data, model = Path(out, "docstrings.csv"), Path(out, "model")
    note(f"Wrote the standard library's docstrings, labelled by area, to {data}. Running:")
    note(f"  plmforge train {data} --time 60s --out {model}\n")
    return train(data, out=model, time=60, device=device, precision=precision, threads=threads)


def docstring_rows() -> list[dict[str, str]]:
    rows, shuffler = [], random.Random(0)
    for area, modules in AREAS.items():
        texts = sorted({text for module in modules.split() for text in _summaries(module)})
        shuffler.shuffle(texts)
        rows += [{"text": text, "label": area} for text in texts[:ROWS_PER_AREA]]
    shuffler.shuffle(rows)
    return rows


def _summaries(module: str) -> Iterator[str]:
    """The first paragraph of each docstring. The source is parsed, and never run."""
    path = Path(sysconfig.get_path("stdlib"), module)
    for file in filter(Path.is_file, [path.with_suffix(".py"), *path.rglob("*.py")]):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                if 5 <= len(words) <= 30:
                    yield " ".join(words)

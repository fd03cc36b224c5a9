"""`run`: the stages of a TOML file, each skipped if nothing that it reads has changed."""

import glob
import hashlib
import inspect
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

import plmforge
from plmforge.support.atomic import SCRATCH_SUFFIX, PathLike, new_file
from plmforge.support.console import note
from plmforge.support.errors import InputError, listing, reading, unknown
from plmforge.text.readers.nested import collection_files

VERBS = ("vocab", "pretrain", "train", "compress", "evaluate", "export")
PATH_OPTIONS = {
    "data",
    "corpus",
    "dev",
    "model",
    "vocab",
    "teacher",
    "student",
    "extend",
    "recipe",
    "against",
}
NOT_FOR_STAGES = {"out", "overwrite"}
REFERENCE = re.compile(r"@([\w-]+)(#.*)?")

Stage = dict[str, Any]


def run(
    file: PathLike,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Return each stage's `{"verb", "out", "skipped", "metrics"}`.

    Paths in the file are relative to it. `out` is by default a folder of its name, beside it.
    """
    path = Path(file).expanduser().resolve()
    with reading(file):
        stages = tomllib.loads(path.read_text("utf-8-sig"))
    folder = Path(out).expanduser().resolve() if out else path.with_suffix("")
    stages = checked_stages(stages, str(file), folder)
    hardware = {"device": device, "precision": precision, "threads": threads}
    with chdir(path.parent):
        named = (each.resolve() for stage in stages.values() for each in _paths(stage))
        if inside := next((each for each in named if folder.is_relative_to(each)), None):
            raise InputError(
                f"The stages would be written into {inside}, which one reads. Add --out."
            )
        return {
            name: _run_stage(folder / name, s, hardware, overwrite) for name, s in stages.items()
        }


def checked_stages(content: Mapping[str, Any], file: str, folder: Path) -> dict[str, Stage]:
    """Every stage is checked before the first one starts."""
    stages: dict[str, Stage] = {}

    def resolved(value: Any) -> Any:
        if not (isinstance(value, str) and (found := REFERENCE.fullmatch(value))):
            return value
        if stages.get(found[1], {"verb": "evaluate"})["verb"] == "evaluate":
            raise InputError(f"{value} names no earlier stage that makes a folder.")
        return f"{folder / found[1]}{found[2] or ''}"

    for name, table in content.items():
        try:
            if not (isinstance(table, dict) and re.fullmatch(r"[\w-]+", name)):
                raise InputError("A stage is a table with a plain name, such as [tagger].")
            stage = {key.lower().replace("-", "_"): value for key, value in table.items()}
            if (verb := stage.pop("verb", name)) not in VERBS:
                raise unknown("verb", str(verb), VERBS)
            parameters = inspect.signature(getattr(plmforge, verb)).parameters
            if strangers := [key for key in stage if key not in parameters.keys() - NOT_FOR_STAGES]:
                raise unknown("option", strangers[0], sorted(parameters.keys() - NOT_FOR_STAGES))
            required = {key for key, p in parameters.items() if p.default is p.empty}
            if missing := sorted(required - stage.keys() - NOT_FOR_STAGES):
                raise InputError(f"It needs {listing(missing)}.")
            stages[name] = {"verb": verb} | {
                k: resolved(v) if k in PATH_OPTIONS else v for k, v in stage.items()
            }
        except InputError as error:
            raise InputError(f"{file}, stage {name!r}: {error}") from None
    if not stages:
        raise InputError(f"{file} has no stages. Add one, such as [train].")
    return stages


def _run_stage(out: Path, stage: Stage, hardware: Stage, overwrite: bool) -> dict[str, Any]:
    verb, stamp = stage["verb"], out.with_name(f"{out.name}.stage.json")
    with reading(stamp):
        earlier = json.loads(stamp.read_text("utf-8")) if stamp.exists() else {}
    inputs, writes = (
        _digest([plmforge.__version__, hardware["precision"], stage], _files(stage)),
        verb != "evaluate",
    )
    # A folder that was changed by hand is no longer this stage's to replace.
    is_ours = earlier.get("made") == _digest(None, _within(out))
    skipped = earlier.get("inputs") == inputs and is_ours and not overwrite
    note(f"Stage {out.name}: {'unchanged, so skipped' if skipped else verb}.")
    if not skipped:
        options = hardware | ({"precision": "auto"} if verb == "export" else {}) | stage
        del options["verb"]
        options["overwrite"] = overwrite
        if writes:
            restarts = earlier.get("started", inputs) != inputs and not out.exists()
            options |= {"out": out, "overwrite": overwrite or is_ours or restarts}
        _write(stamp, earlier | {"started": inputs})
        result = getattr(plmforge, verb)(**options)
        report = getattr(result, "report", result)
        metrics = report.get("metrics") if isinstance(report, dict) else None
        earlier = {"inputs": inputs, "made": _digest(None, _within(out)), "metrics": metrics}
        _write(stamp, earlier)
    return {
        "verb": verb,
        "out": str(out) if writes else None,
        "skipped": skipped,
        "metrics": earlier["metrics"],
    }


def _write(stamp: Path, content: Mapping[str, Any]) -> None:
    with new_file(stamp, overwrite=True) as draft:
        draft.write_text(json.dumps(content), "utf-8")


def _within(path: Path) -> list[Path]:
    files = (file for file in sorted(path.rglob("*")) or [path] if file.is_file())
    return [file for file in files if SCRATCH_SUFFIX not in str(file)]


def _paths(value: Any, key: str = "") -> Iterator[Path]:
    """Those that a stage names. One may come as `name=path`, `path:weight` or `path#task`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _paths(item, name.rpartition(".")[2])
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, key)
    elif isinstance(value, str) and (key in PATH_OPTIONS or key == "set"):
        forms = {value, value.partition("=")[2], value.rpartition(":")[0], value.rpartition("#")[0]}
        for path in (Path(form).expanduser() for form in sorted(forms) if form):
            matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
            yield from [path] if path.exists() else sorted(matches)


def _files(stage: Stage) -> Iterator[Path]:
    parts = (part for path in _paths(stage) for part in collection_files(path) or [path])
    return (file for part in parts for file in _within(part))


def _digest(content: Any, files: Any) -> str:
    digest = hashlib.sha256(json.dumps(content, default=str, sort_keys=True).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(
                "/".join(path.parts[-2:]).encode() + hashlib.file_digest(file, "sha256").digest()
            )
    return digest.hexdigest()

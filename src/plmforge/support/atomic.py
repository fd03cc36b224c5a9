"""Writes that either finish or leave what was there."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from plmforge.support.errors import InputError

SCRATCH_SUFFIX = ".plmforge-partial"

PathLike = str | os.PathLike[str]


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _taken(path: PathLike) -> InputError:
    return InputError(f"{path} already exists. Choose another name, or add --overwrite.")


def free_file(path: PathLike, *, overwrite: bool) -> Path:
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file. Give the name of a file.")
    if target.exists() and not overwrite:
        raise _taken(path)
    return target


@contextmanager
def new_file(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` if the block succeeds."""
    target = free_file(path, overwrite=overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.draft")
    try:
        draft.touch()
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        _flush(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def scratch_beside(folder: Path) -> Path:
    return folder.parent / f"{folder.name}{SCRATCH_SUFFIX}"


class NewFolder:
    """Holds the right to write one folder, and keeps unfinished work beside it.

    Whatever is left in `scratch` outlives a failure, so that the same command can resume.
    """

    def __init__(self, path: PathLike, *, overwrite: bool, inputs: Iterable[object] = ()) -> None:
        self.name, self.overwrite = path, overwrite
        self.path = Path(path).expanduser().resolve()
        needed = [Path(item).expanduser() for item in inputs if isinstance(item, str | os.PathLike)]
        needed += [Path(str(item).rpartition("#")[0]) for item in needed if "#" in item.name]
        for item in Path.cwd(), Path.home(), *needed:
            if item.exists() and item.resolve().is_relative_to(self.path):
                raise InputError(f"--out {path} holds {item}. Name a folder of its own.")
        if os.path.ismount(self.path) or self.path.is_file():
            raise InputError(f"--out {path} is a file or a mount point. Name a new folder.")
        self.scratch = scratch_beside(self.path)
        self._previous = self.scratch / "previous"
        self._lock = FileLock(self.scratch / "lock", timeout=0)

    def __enter__(self) -> NewFolder:
        self.scratch.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another command is writing {self.name}. Wait for it.") from None
        try:
            if self._previous.exists() and not self.path.exists():
                self._previous.rename(self.path)  # The last run died between its two renames.
            self._check_free()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        with suppress(OSError):
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self.scratch.rmdir()

    def _check_free(self) -> None:
        if self.path.exists() and any(self.path.iterdir()) and not self.overwrite:
            raise _taken(self.name)

    @contextmanager
    def publish(self) -> Iterator[Path]:
        """Yield an empty folder to fill, which becomes the output if the block succeeds."""
        draft = self.scratch / "draft"
        for leftover in draft, self._previous:
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                # safetensors writes files that only their owner can read.
                file.chmod(draft.stat().st_mode & 0o666)
                _flush(file)
            self._check_free()
            if self.path.exists():
                shutil.copymode(self.path, draft)
                self.path.rename(self._previous)
            draft.rename(self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(self.scratch, ignore_errors=True)

"""`compress`: the fastest model that stays within a budget of accuracy."""

import time as clock
from dataclasses import replace

from plmforge.checkpoints.bundle import Bundle, as_tensors
from plmforge.checkpoints.folder import read_bundle
from plmforge.checkpoints.model import TaskConfig
from plmforge.checkpoints.seen_rows import INCOMPLETE
from plmforge.inference.model import Model
from plmforge.jobs.compression_run import CompressionRun
from plmforge.jobs.inputs import Names
from plmforge.jobs.reporting import Call
from plmforge.jobs.writing import compress as writing
from plmforge.jobs.writing.rows import split
from plmforge.jobs.writing.run import Stages
from plmforge.jobs.writing.scores import read_for
from plmforge.recipes.compression import method_name, resolve
from plmforge.support.atomic import NewFolder, PathLike
from plmforge.support.console import note, remembering, warn
from plmforge.support.hardware import set_up
from plmforge.support.overrides import Overrides, given_settings
from plmforge.text.columns import Columns
from plmforge.text.corpus.sources import find_corpora, paths_of
from plmforge.text.examples import read_examples
from plmforge.text.tables import Data
from plmforge.training.settings import with_units


def compress(
    model: PathLike,
    data: Data,
    *,
    out: PathLike,
    max_drop: float | None = None,
    method: str | None = None,
    student: PathLike | None = None,
    dev: Data = None,
    corpus: Data = None,
    text_column: Names = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    metric: str | None = None,
    time: str | float | None = None,
    seed: int | None = None,
    set: Overrides = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Model:
    """Save in `out`, and return, the fastest model that loses at most `max_drop` points.

    `report["compression"]` holds every candidate. Repeating an interrupted call resumes it.
    """
    arguments = dict(locals())
    began, name = clock.monotonic(), method_name(method)
    given = given_settings(set, max_drop=max_drop, metric=metric, time=time, seed=seed)
    settings, hardware = resolve(name, with_units(given)), set_up(device, precision, threads)
    corpora = [] if corpus is None else find_corpora(corpus)
    inputs = [model, student, dev, *paths_of(corpora)]
    inputs += data if isinstance(data, list | tuple) else [data]
    with NewFolder(out, overwrite=overwrite, inputs=inputs) as folder, remembering() as said:
        source = read_bundle(model)
        columns, deadline = (
            Columns.asked(text_column, pair_column, label=label_column),
            began + settings.time,
        )
        if source.described.config.generation:
            writing.check_method(
                name,
                given | dict.fromkeys(["corpus"] * bool(corpora) + ["student"] * bool(student)),
            )
            if "compression" in source.described.record:
                warn(f"{model} is compressed already. What it loses now adds to that loss.")
            rows, own = (
                None if each is None else read_for(Model(source, "cpu"), each, columns)
                for each in (data, dev)
            )
            assert rows
            parts = split(
                rows,
                own,
                replace(source.described, private=as_tensors(source.private)),
                settings.seed,
            )
            stages = Stages(hardware, folder.scratch, deadline, overwrite)
            bundle = writing.compress_writer(source, *parts, name, settings, given, stages)
        else:
            source, task = _source(source, model)
            examples = read_examples(data, columns, task.columns, task.kind)
            dev_examples = (
                None if dev is None else read_examples(dev, columns, examples.columns, task.kind)
            )
            run = CompressionRun(
                source, name, settings, hardware, folder.scratch, deadline, overwrite
            )
            bundle = run.run(examples, dev_examples, corpora, student)
        bundle.described.record["seconds"] = round(clock.monotonic() - began, 1)
        with folder.publish() as draft:
            Call(compress, arguments, said).write(bundle, draft)
    return Model(bundle, device, precision, threads)


def _source(source: Bundle, model: PathLike) -> tuple[Bundle, TaskConfig]:
    if source.fallback:
        note(f"{model} is compressed already. This starts again from its larger model.")
        source = replace(source.fallback.bundle, private=source.private)
    elif "compression" in source.described.record:
        warn(f"{model} is compressed already. What it loses now adds to what it lost then.")
    task = Model(source, "cpu").task.config
    source.described.config = source.described.config.but(task=task)
    if "salt" not in source.private or INCOMPLETE in source.private:
        warn(
            f"{model} does not record the rows that it was trained on. The budget is judged "
            "fairly only if none of them is in the data, or if --dev has other rows."
        )
    return source, task

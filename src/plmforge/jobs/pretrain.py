"""`pretrain`: from raw text to a model, from scratch or from a trained model."""

import time as clock
from pathlib import Path
from typing import get_args

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.checkpoints.vocabulary import read_vocabulary
from plmforge.inference.model import Model
from plmforge.jobs.corpus import learn_vocabulary, part_of_vocabulary
from plmforge.jobs.inputs import Names, as_names
from plmforge.jobs.pretraining_run import PretrainingRun, Texts
from plmforge.jobs.reporting import Call
from plmforge.jobs.starting_model import (
    check_fit,
    check_teacher,
    continued_model,
    new_model,
    usual_recipe,
)
from plmforge.recipes.encoders import RECIPES, read_recipe, resolve
from plmforge.recipes.pretraining import BUDGETS
from plmforge.support.atomic import NewFolder, PathLike
from plmforge.support.console import note, remembering
from plmforge.support.errors import InputError
from plmforge.support.hardware import set_up
from plmforge.support.overrides import Overrides, given_settings
from plmforge.text.corpus.sources import find_corpora, paths_of
from plmforge.text.tables import Data
from plmforge.text.vocabularies.kinds import Kind
from plmforge.training.metrics_log import LINES_FILE, copy_logs
from plmforge.training.settings import with_units


def pretrain(
    corpus: Data,
    *,
    out: PathLike,
    recipe: PathLike | None = None,
    size: str | None = None,
    vocab: PathLike | None = None,
    model: PathLike | None = None,
    teacher: PathLike | None = None,
    dev: Data = None,
    text_column: Names = None,
    steps: int | None = None,
    tokens: str | float | None = None,
    epochs: float | None = None,
    time: str | float | None = None,
    lr: float | None = None,
    length: int | None = None,
    clean: bool = False,
    seed: int | None = None,
    set: Overrides = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Model:
    """Pre-train a model, save it in `out` and return it. Its `report` holds the losses.

    `recipe` is a name or a TOML file. Repeating an interrupted call resumes it.
    """
    arguments, began = dict(locals()), clock.monotonic()
    name, given = read_recipe(recipe)
    kind = vocab if vocab in get_args(Kind) and not Path(str(vocab)).exists() else None
    options: dict[str, object] = {
        "vocabulary.kind": kind,
        "corpus.text_column": as_names(text_column) or None,
    }
    options |= {"corpus.cleaning": {} if clean else None, "model": model and str(model)}
    budget = {"steps": steps, "tokens": tokens, "epochs": epochs, "time": time}
    given |= given_settings(set, size=size, lr=lr, length=length, seed=seed, **budget, **options)
    given = with_units(given)
    settings = resolve(name or "fast", given)
    if teacher and settings.objective.written:
        raise InputError(
            "To distil a generating model, use `plmforge compress --method distilgpt2`."
        )
    if teacher and not settings.objective.needs_teacher:
        given = {"objective.inherited": {}} | given
    if teacher and settings.from_teacher:
        given = ({"deepen": 1} if "model" in given else {"model": str(teacher)}) | given
    settings = resolve(name or "fast", given)
    hardware = set_up(device, precision, threads)
    texts = Texts(find_corpora(corpus), () if dev is None else find_corpora(dev))
    inputs = [*paths_of([*texts.corpora, *texts.dev]), vocab, teacher, settings.model]
    inputs += [] if recipe in RECIPES else [recipe]
    with NewFolder(out, overwrite=overwrite, inputs=inputs) as folder, remembering() as said:
        base = read_checkpoint(settings.model) if settings.model else None
        if base and base.config.generation and not (name or given.keys() & {*BUDGETS}):
            given["epochs"] = 1
        if base and base.config.generation:
            given = {"optimizer": "adamw"} | given
        name = name or (usual_recipe(base) if base else "fast")
        settings = resolve(name, given)
        check_fit(name, settings, given, None if kind else vocab, teacher)
        note(f"Recipe: {name}. Losses go to {folder.scratch.name}/{LINES_FILE} while it runs.")
        guide = read_checkpoint(teacher) if teacher else None
        if base:
            start, settings = continued_model(settings, base, given)
        elif vocab and not kind:
            start, settings = new_model(settings, *read_vocabulary(vocab))
        elif guide and settings.objective.mixed:
            smaller = part_of_vocabulary(guide.tokenizer, texts.corpora, settings)
            start, settings = new_model(settings, smaller, guide.config.special_tokens)
        elif guide:
            start, settings = new_model(settings, guide.tokenizer, guide.config.special_tokens)
        else:
            start, settings = new_model(settings, *learn_vocabulary(texts.corpora, settings))
        if guide:
            check_teacher(guide, start, settings)
        del base
        run = PretrainingRun(start, guide, texts, settings, given.keys(), hardware)
        finished = run.run(folder.scratch, overwrite=overwrite)
        del run
        finished.record |= {"recipe": name, "seconds": round(clock.monotonic() - began, 1)}
        with folder.publish() as draft:
            Call(pretrain, arguments, said).write(bundle := Bundle.of(finished), draft)
            copy_logs(folder.scratch, draft)
    return Model(bundle, device, precision, threads)

"""A model with several heads as one that has only one of them, and the reverse."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.model import Checkpoint, TaskConfig
from plmforge.nn.config import Pooling
from plmforge.support.atomic import PathLike
from plmforge.support.errors import unknown


def split_name(model: PathLike) -> tuple[PathLike, str | None]:
    """`folder#name` is one task of a folder."""
    whole, mark, name = str(model).rpartition("#")
    return (whole, name) if whole and mark and not Path(model).exists() else (model, None)


def task_pooling(task: TaskConfig) -> Pooling:
    return "none" if task.per_token else "mean"


def _renamed[Array](arrays: Mapping[str, Array], name: str) -> dict[str, Array]:
    prefix = f"heads.{name}."
    own = {f"head.{key[len(prefix) :]}": arrays[key] for key in arrays if key.startswith(prefix)}
    return {key: arrays[key] for key in arrays if key.startswith("encoder.")} | own


def one_task(
    model: Checkpoint, name: str, task: TaskConfig | None = None, pooling: Pooling | None = None
) -> Checkpoint:
    config, network = model.config, model.config.network
    if not task and name and model.record.get("names") == [name]:
        return model  # Of its several tasks, only this one was kept.
    if not task and name not in config.tasks:
        raise unknown("task", name, config.tasks)
    task = task or config.tasks[name]
    pooling = pooling or task_pooling(task)
    network = network.but(pooling=pooling, head=network.heads.get(name), heads={}, words=None)
    embeds = task.kind == "embedding"
    config = config.but(
        network=network, task=task, tasks={}, sentence_encoder=embeds, unit_vectors=embeds
    )
    record = {key: value for key, value in model.record.items() if key != "tasks"}
    record |= model.record.get("tasks", {}).get(name, {})
    return replace(model, config=config, weights=_renamed(model.weights, name), record=record)


def one_task_bundle(
    bundle: Bundle, name: str, task: TaskConfig | None = None, pooling: Pooling | None = None
) -> Bundle:
    if (described := one_task(bundle.described, name, task, pooling)) is bundle.described:
        return bundle
    return replace(bundle, described=described, floats=_renamed(bundle.floats, name), graphs={})


def joined_tasks(models: Mapping[str, Checkpoint]) -> Checkpoint:
    """One model from several that share their encoder."""
    first, weights, heads = next(iter(models.values())), dict[str, Any](), dict[str, Any]()
    for name, model in models.items():
        weights |= {
            re.sub(r"^head\.", f"heads.{name}.", key): t for key, t in model.weights.items()
        }
        heads |= {name: model.config.network.head} if model.config.network.head else {}
    config = first.config.but(
        network=first.config.network.but(pooling="none", head=None, heads=heads),
        task=None,
        tasks={name: model.config.task for name, model in models.items()},
        sentence_encoder=False,
        unit_vectors=any(model.config.unit_vectors for model in models.values()),
    )
    record = {"tasks": {name: model.record for name, model in models.items()}}
    judged = {name: model.judged[""] for name, model in models.items()}
    return replace(first, config=config, weights=weights, record=record, private={}, judged=judged)

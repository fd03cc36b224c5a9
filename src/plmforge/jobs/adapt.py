"""`train --corpus`: adapt the base model to a domain's text, and judge it by fine-tuning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from plmforge.checkpoints.model import Checkpoint
from plmforge.jobs.fine_tune import best_score
from plmforge.jobs.pretraining_run import PretrainingRun, Texts
from plmforge.jobs.splits import Splits
from plmforge.jobs.starting_model import check_fit, continued_model
from plmforge.recipes.encoders import resolve
from plmforge.recipes.pretraining import BUDGETS, Pretraining
from plmforge.support.console import note
from plmforge.support.errors import InputError
from plmforge.support.hardware import Hardware
from plmforge.text.corpus.sources import Corpus

MOST_EPOCHS, CPU_TOKENS, ACCELERATOR_TOKENS = 4, 1e6, 1e8
SHARE_OF_TIME = 1 / 3
# Under a time limit, no more is read than keeps tokenising to under a tenth of it.
CHARACTERS_A_SECOND = 400_000


def adaptation_recipe(
    given: Mapping[str, Any], seconds: float | None, seed: int, hardware: Hardware
) -> Pretraining:
    tokens = CPU_TOKENS if hardware.device.type == "cpu" else ACCELERATOR_TOKENS
    budget = {"epochs": MOST_EPOCHS} | (
        {"time": seconds * SHARE_OF_TIME} if seconds else {"tokens": tokens}
    )
    fields: dict[str, Any] = {
        "seed": seed,
        **({} if given.keys() & set(BUDGETS) else budget),
        **given,
    }
    if seconds:
        fields.setdefault("corpus.most_characters", max(10**6, int(seconds * CHARACTERS_A_SECOND)))
    recipe = resolve("dapt", fields | {"model": "The base model"})
    check_fit("dapt", recipe, given, vocab=None, teacher=None)
    if recipe.deepen != 1:
        raise InputError("Adaptation keeps the model's depth. Deepen it with `plmforge pretrain`.")
    return recipe


@dataclass(frozen=True)
class Adapted:
    encoder: dict[str, Tensor]
    record: dict[str, Any]

    def onto(self, base: Checkpoint) -> Checkpoint:
        return replace(base, weights=base.weights | self.encoder)

    def judge(self, plain: Checkpoint, adapted: Checkpoint) -> Checkpoint:
        """The better of the two fine-tuned models on the dev split."""
        without, with_ = best_score(plain), best_score(adapted)
        kept = with_.beats(without)
        note(
            f"On dev: {with_.metric:.2%} with adaptation, and {without.metric:.2%} without. The "
            f"{'adapted' if kept else 'unadapted'} model is kept."
        )
        winner = adapted if kept else plain
        winner.record["adaptation"] = {
            "kept": kept,
            "dev_with": with_.metric,
            "dev_without": without.metric,
            "loss_before": self.record["loss_before"],
            "loss_after": self.record["metrics"]["loss"],
            "tokens": self.record["tokens"]["trained"],
        }
        return winner


def adapt(
    base: Checkpoint,
    corpora: Sequence[Corpus],
    tasks: Sequence[Splits],
    recipe: Pretraining,
    given: Mapping[str, Any],
    hardware: Hardware,
    scratch: Path,
    *,
    overwrite: bool,
) -> Adapted:
    # An archive often holds the labelled texts too. Training on the dev rows would flatter it.
    texts = Texts(corpora, never=[side for t in tasks for row in t.dev for side in t.texts[row]])
    recipe = recipe.but(corpus=recipe.corpus.but(usual_column=tasks[0].columns.text))
    start, recipe = continued_model(recipe, base, given)
    run = PretrainingRun(start, None, texts, recipe, given.keys(), hardware)
    result = run.run(scratch, overwrite=overwrite, keep_state=True)
    encoder = {name: t for name, t in result.weights.items() if name.startswith("encoder.")}
    return Adapted(encoder, result.record)

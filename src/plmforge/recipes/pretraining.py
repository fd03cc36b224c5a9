"""The settings of pre-training, and the defaults that suit a model, a budget and a machine."""

import math
from collections.abc import Set
from typing import Annotated, Literal

import torch
from pydantic import Field

from plmforge.nn.config import Rows, TransformerConfig
from plmforge.objectives.config import ObjectiveConfig
from plmforge.recipes.architectures import Architecture, Size
from plmforge.support.hardware import Hardware
from plmforge.text.corpus.documents import Reading
from plmforge.text.vocabularies.kinds import VocabularySettings
from plmforge.training.settings import LoopSettings, Positive, Share

BUDGETS = ("steps", "tokens", "epochs", "time")
TOKENS_PER_WEIGHT, MOST_EPOCHS = 20, 10
FEWEST_STEPS, FULL_STEP = 80, 16384
# Embeddings that start as word vectors should change slowly, or they lose their geometry.
INFORMED_PACE = 1 / 15


class Pretraining(LoopSettings):
    """A recipe. What is `None` is chosen when the corpus and the model are known."""

    model: str | None = None
    """The model to continue."""
    needs_model: bool = False
    size: Size = "tiny"
    architecture: Architecture = Architecture()
    vocabulary: VocabularySettings = VocabularySettings()
    corpus: Reading = Reading()
    objective: ObjectiveConfig = ObjectiveConfig()
    length: Annotated[Rows, Field(ge=8)] | None = None
    whole_sentences: bool = True
    """Otherwise examples are filled to the last token."""
    start: Literal["random", "informed"] = "random"
    from_teacher: bool = False
    """Without a `model`, the teacher is the model to continue."""
    deepen: Annotated[float, Field(gt=0, le=16)] = 1
    """Duplicate or skip the layers of `model` until it is this many times as deep."""
    doublings: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()
    """The shares of the run at which a shallow model is stacked on itself."""
    frozen_share: Share = 0.2
    """If `model` lacks a head that the objective needs, the head first trains alone this long."""
    new_head_pace: Positive = 10
    """The rate of such a head, as a multiple of `lr`."""

    steps: Annotated[int, Field(ge=0)] | None = None
    tokens: Annotated[float, Field(ge=1, le=1e18)] | None = None
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    time: Positive | None = None
    batch_tokens: Annotated[int, Field(ge=1)] | None = None
    lr: Positive | None = None  # type: ignore[assignment]
    beta2: Share = 0.98
    evaluations: Annotated[int, Field(ge=1)] = 10
    patience: Annotated[int, Field(ge=1)] = 1000
    dev_tokens: Annotated[int, Field(ge=1)] | None = None
    max_unknown: Annotated[float, Field(ge=0, le=1)] = 0.4


def nominal_speed(hardware: Hardware) -> float:
    """Operations a second. It is not measured, so that a run's settings never vary by chance."""
    if hardware.device.type != "cpu":
        return 5e13 if hardware.device.type == "cuda" else 2e12
    return hardware.threads * (1.5e11 if hardware.dtype == torch.bfloat16 else 6e10)


def with_defaults(
    recipe: Pretraining,
    given: Set[str],
    encoder: TransformerConfig,
    weights: int,
    corpus_tokens: int,
    hardware: Hardware,
    *,
    continued: bool,
) -> Pretraining:
    """Turn the budget into steps or seconds, and fit the batch and the rate to it."""
    limits = [recipe.tokens, recipe.epochs and recipe.epochs * corpus_tokens]
    if all(getattr(recipe, name) is None for name in BUDGETS):
        limits = [MOST_EPOCHS * corpus_tokens, TOKENS_PER_WEIGHT * weights]
    tokens = min(filter(None, limits), default=math.inf)
    work = 6 * (12 * len(encoder.order) * encoder.width**2) / nominal_speed(hardware)
    expected = min(tokens, (recipe.time or math.inf) / work)
    if recipe.steps is not None:
        expected = min(
            expected, recipe.steps * (recipe.batch_tokens or _batch_for_steps(recipe.steps))
        )
    batch = recipe.batch_tokens
    # A paper's batch suits the paper's budget. In a smaller one it would leave too few steps.
    if batch is None or ("batch_tokens" not in given and given & set(BUDGETS)):
        fitted = _batch_for_tokens(expected)
        if recipe.steps and not recipe.time and math.isinf(tokens):
            fitted = _batch_for_steps(recipe.steps)
        # A small step does not fill the matrix products, and repays Muon's own cost still less.
        least = min(hardware.pass_tokens, FULL_STEP) // (1 if recipe.optimizer == "muon" else 2)
        fitted = max(fitted, recipe.length or 1, int(min(least, expected / FEWEST_STEPS)))
        batch = min(batch or fitted, fitted)
    steps = [recipe.steps, math.ceil(tokens / batch) if math.isfinite(tokens) else None]
    if recipe.start == "informed" and "embedding_pace" not in given:
        recipe = recipe.but(embedding_pace=INFORMED_PACE)
    return recipe.but(
        steps=min((count for count in steps if count is not None), default=None),
        batch_tokens=batch,
        lr=recipe.lr or _learning_rate(recipe, encoder, batch, continued),
        dev_tokens=recipe.dev_tokens or int(min(100_000, max(8000, expected / 100))),
        pass_tokens=recipe.pass_tokens if "pass_tokens" in given else _pass(hardware, encoder),
    )


def _pass(hardware: Hardware, encoder: TransformerConfig) -> int:
    """A little over a power of two, so that a step of that size is not split."""
    return hardware.pass_tokens * 5 // 4 // min(4, max(1, encoder.width // 384))


def _batch_for_tokens(tokens: float) -> int:
    """The best batch grows with about the square root of the run."""
    return int(2 ** min(21, max(8, round(math.log2(1.5 * math.sqrt(max(1, tokens)))))))


def _batch_for_steps(steps: int) -> int:
    return min(2**17, max(2048, _batch_for_tokens(2 * steps**2)))


def _learning_rate(
    recipe: Pretraining, encoder: TransformerConfig, batch: int, continued: bool
) -> float:
    """Muon's was tuned at a width of 256, in steps of 2,048 tokens. The rest are usual values."""
    rate = {"adamw": 1e-3, "muon": 6e-3, "lamb": 5e-3}[recipe.optimizer]
    rate *= 256 / max(256, encoder.width) * min(2, (batch / 2048) ** 0.25)
    rate *= 0.5 if encoder.layers[0].kind == "post_norm" else 1
    return float(f"{rate * (0.3 if continued else 1):.1e}")

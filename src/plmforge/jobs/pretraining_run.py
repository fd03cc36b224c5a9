"""The stages of `pretrain`: a model to start from, its corpus, and the loop."""

import math
import time
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import plmforge
from plmforge.checkpoints.model import Checkpoint
from plmforge.jobs.corpus import prepare_corpus
from plmforge.nn.network import Network
from plmforge.nn.weights import randomise, relayered
from plmforge.objectives.denoising import SPARE_TOKENS, Denoiser, control_code
from plmforge.objectives.matching import Matcher
from plmforge.objectives.mixed_vocabulary import MixedVocabulary
from plmforge.objectives.sequences import Assembler
from plmforge.objectives.step import Setting
from plmforge.objectives.stream import HeldOut, Stream
from plmforge.objectives.trainee import Trainee
from plmforge.recipes.pretraining import Pretraining, with_defaults
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError, listing
from plmforge.support.hardware import Hardware
from plmforge.text.corpus.sources import Corpus
from plmforge.training import head_start
from plmforge.training.loop import Loop, Outcome
from plmforge.training.metrics_log import metrics_log
from plmforge.training.phases import Phases
from plmforge.training.resume import FREE_SETTINGS, RunStore
from plmforge.training.strategy import Accumulate

OWN, SCAFFOLD = "network.", "scaffold."
# Scoring gets this share of a run's time, and a token costs a third as much to score as to train.
SCORING_SHARE = 0.02


@dataclass(frozen=True)
class Texts:
    corpora: Sequence[Corpus]
    dev: Sequence[Corpus] = ()
    never: Sequence[str] = field(default_factory=list)
    """Texts whose sentences must not be trained on."""


class PretrainingRun:
    """`start` has the shape of the result. The weights that it lacks are made here."""

    def __init__(
        self,
        start: Checkpoint,
        teacher: Checkpoint | None,
        texts: Texts,
        recipe: Pretraining,
        given: Set[str],
        hardware: Hardware,
    ) -> None:
        self.start, self.hardware, objective = start, hardware, recipe.objective
        assert recipe.length
        mask_id, written = 0 if objective.written else start.mask_id, objective.written
        relation = objective.sentences.relation if objective.sentences else None
        codes = [control_code(corpus.name) for corpus in (*texts.corpora, *texts.dev)]
        codes *= bool(objective.causal and objective.causal.control_codes)
        spare = SPARE_TOKENS * bool(written) + max(
            map(len, start.tokenizer.encode(codes)), default=0
        )
        assemble = Assembler(start.tokenizer, recipe.length - spare, relation)
        if codes:
            note(f"Open each prompt with a control code: {listing(codes[: len(texts.corpora)])}.")
        if objective.masked.unit == "word" and not assemble.edges.marked:
            raise InputError(
                "This vocabulary does not mark where words begin. Add "
                "--set objective.masked.unit=token."
            )
        self.prepared = prepared = prepare_corpus(
            texts.corpora, texts.dev, start.tokenizer, assemble, recipe, texts.never
        )
        self.identity = {
            "control codes": codes or None,
            "corpus": prepared.identity,
            "model": start.fingerprint(),
            "teacher": teacher and teacher.fingerprint(),
        }
        torch.manual_seed(recipe.seed)
        self.trainee = trainee = Trainee(Network(start.config.network), objective)
        self.inherited = self._fill_weights(recipe)
        trainee.to(hardware.device).eval()
        guide = self._add_teacher(teacher, recipe) if teacher else None
        self.parameters = sum(weight.numel() for weight in trainee.network.parameters())
        self.recipe = recipe = with_defaults(
            recipe,
            given,
            start.config.network.encoder,
            self.parameters,
            prepared.tokens,
            hardware,
            continued=bool(self.inherited),
        )
        assert recipe.batch_tokens
        assert recipe.dev_tokens
        ordinary = np.flatnonzero(~assemble.edges.special)
        # A packed batch has no padding, which frees that token to be the pseudo-mask.
        pseudo_id = start.tokenizer.find(start.config.special_tokens.get("pad_token", "")) or 0
        denoiser = Denoiser(start, written, ordinary) if written else None
        setting = Setting(objective, trainee, mask_id, ordinary, guide, pseudo_id, denoiser)
        self.stream = Stream(
            setting, assemble, prepared.sources, recipe.batch_tokens, recipe.steps, recipe.seed
        )
        picks = prepared.dev_picks(recipe.dev_tokens)
        self.held_out = HeldOut(setting, assemble, picks, recipe.pass_tokens)
        self._describe()

    def _fill_weights(self, recipe: Pretraining) -> set[str]:
        """Returns the names of the weights that came from `start`."""
        start, trainee = self.start, self.trainee
        known = {OWN + name: tensor for name, tensor in start.weights.items()}
        known |= {name.removeprefix(SCAFFOLD): tensor for name, tensor in start.private.items()}
        randomise(trainee)
        if (start.weights or recipe.start == "informed") and not start.config.generation:
            for network in filter(None, (trainee.network, trainee.generator)):
                if network.config.words:
                    head_start.set_word_prior(network.words, self.prepared.counts)
        inherited = set()
        for name, weight in trainee.named_parameters():
            if name in known and known[name].shape == weight.shape:
                weight.data.copy_(known[name])
                inherited.add(name)
        start.weights, start.spare = {}, {}  # The trainee has its own copy.
        return inherited

    def _add_teacher(self, teacher: Checkpoint, recipe: Pretraining) -> Network:
        """Open the teacher, and give the trainee the maps that lie between the two."""
        trainee, device, objective = self.trainee, self.hardware.device, recipe.objective
        config, weights = teacher.config.network, teacher.weights
        network = Network.of(
            *relayered(config, weights) if objective.mixed else (config, weights), device
        )
        network.requires_grad_(False).compute_in(self.hardware.dtype)
        teacher.weights = {}
        if objective.matched:
            trainee.matcher = Matcher(trainee.network.config.encoder, config.encoder).to(device)
        if objective.mixed:
            vocabularies = self.start.tokenizer, teacher.tokenizer
            trainee.mixing = MixedVocabulary(trainee.network, network, *vocabularies).to(device)
        return network

    def _new_head(self) -> bool:
        """Whether a trained model lacks a head that most of its loss comes through."""
        names = {name for name, _ in self.trainee.named_parameters()} - self.inherited
        main = (f"{OWN}words.", f"{OWN}heads.replaced.", "generator.")
        return bool(self.inherited) and any(name.startswith(main) for name in names)

    def _describe(self) -> None:
        recipe, encoder = self.recipe, self.start.config.network.encoder
        note(
            f"Model: {len(encoder.order)} layers of {encoder.width}, {self.parameters:,} weights, "
            f"{self.start.tokenizer.size:,} tokens in its vocabulary."
        )
        if self._new_head() and recipe.frozen_share:
            note(f"It lacks a head, which trains alone for the first {recipe.frozen_share:.0%}.")
        limits = [f"{recipe.steps:,} steps"] if recipe.steps is not None else []
        limits += [f"{recipe.time:g} s"] if recipe.time else []
        note(
            f"Settings: {' or '.join(limits)}, {recipe.batch_tokens:,} tokens in a step, length "
            f"{recipe.length}, {recipe.optimizer} at rate {recipe.lr:g}; on {self.hardware}."
        )

    def run(self, scratch: Path, *, overwrite: bool, keep_state: bool = False) -> Checkpoint:
        recipe, trainee = self.recipe, self.trainee
        identity = self.identity | recipe.model_dump(exclude={*FREE_SETTINGS, "model"})
        store = RunStore(scratch / "pretrain.safetensors", identity, overwrite=overwrite)
        began = time.monotonic()
        if recipe.start == "informed" and not (self.inherited or store.started):
            head_start.give_head_start(trainee.network, self.prepared.sources)
        spent = time.monotonic() - began
        strategy = Accumulate(trainee, recipe.pass_tokens)
        frozen_share = recipe.frozen_share * self._new_head()
        loop = Loop(trainee, strategy, self.stream, self.held_out, recipe, self.hardware, store)
        loop.adjust = Phases(trainee, self.inherited, frozen_share, recipe.doublings)
        for name in loop.optimizer.weights().keys() - self.inherited if self.inherited else ():
            loop.optimizer.hasten(name, recipe.new_head_pace)
        if resumed := store.started:
            loop.resume()
        with metrics_log(scratch, loop.progress.step if resumed else None) as loop.observe:
            if not resumed:
                self._begin(loop, spent)
            return self._finish(loop.run(keep_state=keep_state))

    def _begin(self, loop: Loop, spent: float) -> None:
        recipe, began = self.recipe, time.monotonic()
        score, outputs = self.held_out()
        seconds = time.monotonic() - began
        note(f"Before training: loss {score.loss:.3f} on {self.held_out.tokens:,} held-out tokens.")
        loop.start(score, outputs, recipe.time and recipe.time - spent, seconds, SCORING_SHARE)
        if recipe.steps and recipe.batch_tokens and "evaluations" not in recipe.model_fields_set:
            affordable = (
                SCORING_SHARE * 3 * recipe.steps * recipe.batch_tokens / self.held_out.tokens
            )
            loop.progress.evaluations = min(loop.progress.evaluations, math.ceil(affordable))

    def _finish(self, outcome: Outcome) -> Checkpoint:
        start, progress = self.start, outcome.progress
        weights = {k.removeprefix(OWN): t for k, t in outcome.weights.items() if k.startswith(OWN)}
        scaffold = {SCAFFOLD + k: t for k, t in outcome.weights.items() if not k.startswith(OWN)}
        first, best = progress.history[0], progress.history[progress.best]
        if progress.stopped == "diverged" and 0 < best["step"] <= progress.chosen.get(
            "shallow_until", 0
        ):
            raise InputError("The run diverged before it was scored at its full depth. Lower --lr.")
        if progress.step and not progress.best:
            warn("Training did not lower the held-out loss, so the starting weights are kept.")
        elif progress.best < len(progress.history) - 1:
            note(f"The weights of step {best['step']:,} scored best, and are kept.")
        record = {
            "plmforge": plmforge.__version__,
            "base_model": start.origin and start.origin.model_dump(),
            "settings": self.recipe.model_dump(exclude={"model"}),
            "hardware": str(self.hardware),
            "parameters": self.parameters,
            "tokens": {
                "corpus": self.prepared.tokens,
                "trained": progress.tokens,
                "dev": self.held_out.tokens,
            },
            "metrics": {"loss": best["loss"], **best["terms"]},
            "loss_before": first["loss"],
            **progress.record(),
        }
        private = {k: t for k, t in start.private.items() if not k.startswith(SCAFFOLD)} | scaffold
        return Checkpoint(start.config, weights, start.tokenizer, start.origin, record, private)

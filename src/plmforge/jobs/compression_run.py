"""The steps of `compress`: rows, a teacher in int8, students, and the verdict."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import plmforge
from plmforge.checkpoints.bundle import Bundle, as_tensors
from plmforge.checkpoints.export import readable_length
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.checkpoints.model import Checkpoint, TaskConfig
from plmforge.checkpoints.seen_rows import INCOMPLETE, remember_rows, was_trained_on
from plmforge.compression import shapes
from plmforge.compression.int8 import quantised
from plmforge.compression.judge import Judge, Verdict
from plmforge.compression.pool import Pool, teach
from plmforge.compression.pupils import Materials
from plmforge.compression.settings import Compression
from plmforge.compression.stages import Stages
from plmforge.compression.subject import Classes, Subject
from plmforge.compression.workshop import Workshop
from plmforge.inference.model import Model
from plmforge.jobs.learner import CENTRE_ROWS_PER_CLASS
from plmforge.jobs.splits import usual_metric
from plmforge.jobs.starting_student import fitted_student, published_student
from plmforge.jobs.study import Study, plan_study, unlabelled_texts
from plmforge.objectives.supervised import Classifying
from plmforge.recipes.compression import DEFAULT_METHOD, FINER_SPEEDUPS, FOR_WRITERS, METHODS
from plmforge.recipes.pretraining import nominal_speed
from plmforge.reports import judged
from plmforge.support.atomic import PathLike
from plmforge.support.console import note
from plmforge.support.errors import InputError
from plmforge.support.hardware import Hardware
from plmforge.tasks.kinds import task_for
from plmforge.tasks.task import Task
from plmforge.text.corpus.sources import Corpus
from plmforge.text.examples import Examples
from plmforge.text.windows import Text
from plmforge.training.resume import FREE_SETTINGS, RunStore
from plmforge.training.warm_start import class_centres, spread_over_classes

# Shares of the time: for the teacher's answers, for scoring it, and for each quick measurement.
TEACHING_SHARE, JUDGING_SHARE, SAMPLE_SHARE = 0.25, 0.1, 0.04
FEWEST_SAMPLE_TOKENS, MOST_SAMPLE_TOKENS = 2000, 20_000
CHARACTERS_A_TOKEN, MOST_CHARACTERS = 4, 50_000_000
SECONDS_TO_FINISH = 5
CPU = torch.device("cpu")
SAMPLE_TEXTS = 1000


@dataclass
class CompressionRun:
    source: Bundle
    method: str
    settings: Compression
    hardware: Hardware
    scratch: Path
    deadline: float
    overwrite: bool

    def _affordable_tokens(self, device: torch.device = CPU) -> float:
        """About what the teacher could read in all the time. It is the same in a resumed run."""
        speed = nominal_speed(replace(self.hardware, device=device, dtype=torch.float32))
        return self.settings.time * speed / shapes.work(self.source.described.config.network)

    def run(
        self,
        examples: Examples,
        dev: Examples | None,
        corpora: Sequence[Corpus],
        student: PathLike | None = None,
    ) -> Bundle:
        source, settings, task = self.source, self.settings, self.source.described.config.task
        assert task
        check_method(self.method, settings, source.described, task.kind, student)
        if task.kind not in ("classification", "ner"):  # No other has a measure of its doubt.
            finer = settings.fallback and settings.speedups == METHODS[DEFAULT_METHOD]["speedups"]
            speedups = FINER_SPEEDUPS if finer else settings.speedups
            settings = self.settings = settings.but(fallback=False, speedups=speedups)
        start = read_checkpoint(student) if student else None
        memories = [source.private, start.private if start else {}]
        affordable = JUDGING_SHARE * self._affordable_tokens() * CHARACTERS_A_TOKEN
        study = plan_study(
            examples, dev, task, memories, settings.max_drop, settings.seed, affordable
        )
        subject, parts = self._subject(task, study), (study.choice, study.check)
        seen, texts, labelled = self._material(
            subject.task, study, corpora if settings.losses else ()
        )
        if start:
            start = fitted_student(start, source.described, texts)
        elif settings.pretrained:
            start = published_student(source.described, texts)
        note(
            f"Rows: {len(study.train):,} to learn from. Of those never trained on, "
            f"{len(study.choice):,} choose among the candidates and {len(study.check):,} check the "
            f"choice.\nMethod: {self.method}. It may lose {settings.max_drop:g} of 100 points of "
            f"{subject.metric}, and take {settings.time:g} s."
        )
        judge = Judge(
            source.compact(), subject, study.texts, parts, settings.max_drop, self.hardware.threads
        )
        if not source.int8:
            sample = source.described.tokenize(texts[:SAMPLE_TEXTS])
            rounded = quantised(source, sample, np.arange(len(sample)), self.hardware.device)
            if (candidate := judge.measure("the source in int8", rounded.compact())).fits:
                judge.teacher = candidate
        untrained = len(judge.candidates) if settings.losses else 1
        if settings.losses:
            self._train(judge, study, texts, labelled, start)
        own = judge.candidates[untrained:] if self.method != DEFAULT_METHOD else []
        verdict = judge.decide(settings.fallback, own)
        if verdict.chosen in (judge.source, judge.teacher):
            start, seen = None, []
        return self._finish(
            verdict, subject, study, seen, start, changed=verdict.chosen is not judge.source
        )

    def _subject(self, config: TaskConfig, study: Study) -> Subject:
        record = self.source.described.record
        known, task = (
            record.get("settings", {}),
            task_for(config, self.source.described, study.rows),
        )
        trained_by = record.get("metric") or known.get("metric")
        usual = (
            trained_by
            if trained_by in task.metrics_to_choose
            else usual_metric(task, study.classes)
        )
        metric = task.metric_name(self.settings.metric or usual)
        if config.kind == "classification":
            return Classes(task, study.classes, metric, known.get("min_precision"))
        return Subject(task, study.rows.labels, metric)

    def _material(
        self, task: Task, study: Study, corpora: Sequence[Corpus]
    ) -> tuple[list[Text], list[Text], np.ndarray]:
        """The inputs that there is time for, the texts read for them, and their rows or -1."""
        room = min(
            MOST_CHARACTERS, self._affordable_tokens(self.hardware.device) * CHARACTERS_A_TOKEN
        )
        sizes = np.cumsum([sum(map(len, study.texts[row])) for row in study.train])
        rows = study.train[: max(SAMPLE_TEXTS, np.searchsorted(sizes, room))]
        extra: list[Text] = []
        kind, held_out = task.config.kind, [study.texts[row] for row in study.held_out]
        if corpora and kind != "choice":
            columns = task.config.columns.text if task.config.columns else ()
            held_out = list(task.passages(held_out)[0]) if kind == "embedding" else held_out
            extra = unlabelled_texts(corpora, held_out, columns, int(TEACHING_SHARE * room))
            note(f"The corpus adds {len(extra):,} unlabelled texts.")
        inputs = [*(study.texts[row] for row in rows), *extra]
        texts = task.passages(inputs)[0]
        labelled = np.full(len(texts), -1)
        if kind == "classification":
            labelled[: len(rows)] = rows
        order = np.random.default_rng(self.settings.seed).permutation(len(labelled))
        return inputs, [texts[index] for index in order.tolist()], labelled[order]

    def _train(
        self,
        judge: Judge,
        study: Study,
        texts: list[Text],
        labelled: np.ndarray,
        start: Checkpoint | None,
    ) -> None:
        settings, teacher, hardware = self.settings, self.source.checkpoint(), self.hardware
        data = repr((texts, study.classes[labelled].tolist())).encode()
        identity = {
            "data": hashlib.sha256(data).hexdigest(),
            "model": teacher.fingerprint(),
            "student": start and start.fingerprint(),
            **settings.model_dump(exclude=FREE_SETTINGS),
        }
        store = RunStore(self.scratch / "pool.safetensors", identity, overwrite=self.overwrite)
        # The last candidates, the check and the report take about as long as this.
        closing = SECONDS_TO_FINISH + 2.5 * len(study.held_out) / judge.teacher.texts_per_second
        deadline = self.deadline - closing
        if store.started:
            state, progress = store.load()
            pool, deadline = Pool.restored(state), deadline - progress["seconds"]
        else:
            for stale in self.scratch.glob("stage-*"):
                stale.unlink()
            pool, seconds = self._ask(judge.teacher.bundle, texts, labelled, deadline)
            store.save(pool.state(), {"seconds": seconds})
        tokens = int(SAMPLE_SHARE * self._affordable_tokens(hardware.device))
        tokens = min(max(tokens, FEWEST_SAMPLE_TOKENS), MOST_SAMPLE_TOKENS)
        materials = Materials(teacher, pool, hardware.device, tokens)
        watched = [study.texts[row] for row in study.choice], study.choice
        shop = Workshop(
            materials, judge.subject, watched, settings, hardware, self.scratch, identity
        )
        Stages(shop, judge, texts, deadline).run(start)

    def _ask(
        self, teacher: Bundle, texts: list[Text], labelled: np.ndarray, deadline: float
    ) -> tuple[Pool, float]:
        settings, config, began = self.settings, teacher.described.config, time.monotonic()
        limit = readable_length(config) if settings.traces else None
        device = str(self.hardware.device)
        pool = teach(
            Model(teacher, device, "auto", self.hardware.threads),
            teacher.described.tokenize(texts, limit),
            labelled,
            settings.copies,
            settings.seed,
            began + TEACHING_SHARE * (deadline - began),
        )
        note(f"The teacher answered {pool.answered:,} texts, augmented ones included.")
        return pool, time.monotonic() - began

    def _finish(
        self,
        verdict: Verdict,
        subject: Subject,
        study: Study,
        trained: list[Text],
        start: Checkpoint | None,
        *,
        changed: bool,
    ) -> Bundle:
        chosen, source = verdict.chosen.bundle, self.source.described
        if isinstance(subject, Classes) and not changed:
            subject = replace(subject, min_precision=None)
        config, metrics = subject.concluded(chosen.described.config, verdict.scores, study.held_out)
        record = source.record | {
            "plmforge": plmforge.__version__,
            "base_model": source.origin and source.origin.model_dump(),
            "rows": {"train": len(study.train), "dev": len(study.held_out)},
            "task": subject.task.config.kind,
            "metric": subject.metric,
            "metrics": metrics,
            "threshold": config.task and config.task.threshold,
            "compression": verdict.report
            | {
                "method": self.method,
                "settings": self.settings.model_dump(),
                "student_base": start and start.origin and start.origin.model_dump(),
                "threads": self.hardware.threads,
            },
        }
        described = replace(chosen.described, config=config, record=record, origin=source.origin)
        private = self._memory(chosen, study, trained, start)
        result = replace(
            chosen, described=described, private={k: t.numpy() for k, t in private.items()}
        )
        assert config.task
        task, rows = replace(subject.task, config=config.task), study.rows.select(study.held_out)
        model = Model(result, "cpu", "auto", self.hardware.threads)
        answers = judged.answered(model, task, replace(rows, documents=[]))
        described.judged = {"": judged.judge(task, rows, answers, subject.metric)}
        return result

    def _memory(
        self, chosen: Bundle, study: Study, trained: list[Text], start: Checkpoint | None
    ) -> dict[str, Tensor]:
        """What further training and compression need to know of this run."""
        earlier = as_tensors(self.source.private)
        if "salt" not in earlier:
            earlier[INCOMPLETE] = torch.ones(1)
        by_student = was_trained_on(start.private if start else {}, study.texts)
        trained = [*trained, *compress(study.texts, by_student)]
        held_out = [study.texts[row] for row in study.held_out]
        private = remember_rows(replace(chosen.described, private=earlier), trained, held_out)
        centres = earlier.get("class_centres")
        reshaped = chosen.described.config.network != self.source.described.config.network
        if study.rows.kind == "classification" and (reshaped or trained):
            centres = _class_centres(chosen, study, self.hardware)
        return private if centres is None else private | {"class_centres": centres}


def check_method(
    name: str, settings: Compression, source: Checkpoint, kind: str, student: PathLike | None
) -> None:
    encoder, per_token = source.config.network.encoder, TaskConfig(kind=kind).per_token  # type: ignore[arg-type]
    resizes = settings.technique == "mixed_vocabulary" or settings.student.survivors
    if (settings.technique == "exits" and kind != "classification") or (per_token and resizes):
        raise InputError(f"{name} does not apply to {kind}. Leave out --method, or choose another.")
    if name in FOR_WRITERS:
        raise InputError(f"{name} is for a model that generates text.")
    if settings.losses and source.config.published:
        raise InputError(f"A {source.config.family} classifier takes only --method quantization.")
    if settings.losses and not encoder.is_plain:
        raise InputError("This model's layers cannot be cut again. Compress its teacher.")
    if student and (
        not settings.losses or settings.technique in ("replacing", "squeezing", "mixed_vocabulary")
    ):
        raise InputError(f"{name} starts from the model's own weights, and takes no --student.")


def _class_centres(model: Bundle, study: Study, hardware: Hardware) -> Tensor | None:
    assert model.described.config.task
    count = len(model.described.config.task.labels)
    rows = spread_over_classes(study.classes, study.train, 0)[: CENTRE_ROWS_PER_CLASS * count]
    network = Model(model, str(hardware.device), "fp32", hardware.threads).on_torch.network
    task, classes = task_for(model.described.config.task, model.described), study.classes[rows]
    encoded = task.encode(model.described, [study.texts[row] for row in rows])
    counts = np.bincount(classes, minlength=count)
    objective = Classifying(network, task, encoded, classes.tolist(), "accuracy", counts=counts)
    return class_centres(objective, np.arange(len(rows)), None)

"""The steps of `compress`: rows, a teacher in int8, students, and the verdict."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import plmforge
from plmforge.checkpoints.bundle import Bundle, as_tensors
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.checkpoints.model import Checkpoint
from plmforge.checkpoints.seen_rows import remember_rows
from plmforge.compression import shapes
from plmforge.compression.int8 import quantised
from plmforge.compression.judge import Judge, Verdict
from plmforge.compression.pool import Pool, teach
from plmforge.compression.settings import Compression
from plmforge.compression.stages import Stages
from plmforge.compression.workshop import Workshop
from plmforge.inference.model import Model
from plmforge.jobs.study import Study, plan_study, unlabelled_texts
from plmforge.recipes.base_models import ENGLISH, ENGLISH_TOKENS, ENGLISH_WORK
from plmforge.recipes.pretraining import nominal_speed
from plmforge.support.atomic import PathLike
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError
from plmforge.support.hardware import Hardware
from plmforge.tasks.metrics import is_skewed, metric_name
from plmforge.tasks.subject import Classes
from plmforge.text.corpus.sources import Corpus
from plmforge.text.examples import Examples
from plmforge.text.windows import Text
from plmforge.training.resume import FREE_SETTINGS, RunStore

# Shares of the time: for the teacher's answers, for scoring it, and for each quick measurement.
TEACHING_SHARE, JUDGING_SHARE, SAMPLE_SHARE = 0.25, 0.1, 0.04
FEWEST_SAMPLE_TOKENS, MOST_SAMPLE_TOKENS = 2000, 20_000
CHARACTERS_A_TOKEN, MOST_CHARACTERS = 4, 50_000_000
SECONDS_TO_FINISH = 5
# A small published model is the better start if the teacher does this many times its work.
LARGE = 4


@dataclass
class CompressionRun:
    source: Bundle
    method: str
    settings: Compression
    hardware: Hardware
    scratch: Path
    deadline: float
    overwrite: bool

    @property
    def _affordable_tokens(self) -> float:
        """About what the teacher could read in all the time. It is the same in a resumed run."""
        speed = nominal_speed(
            replace(self.hardware, device=torch.device("cpu"), dtype=torch.float32)
        )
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
        if settings.losses and not source.described.config.network.encoder.is_plain:
            raise InputError("This model's layers cannot be cut again. Compress its teacher.")
        if student and (
            not settings.losses
            or settings.technique in ("replacing", "squeezing", "mixed_vocabulary")
        ):
            raise InputError(
                f"{self.method} starts from the model's own weights, and takes no --student."
            )
        start = read_checkpoint(student) if student else None
        memories = [source.private, start.private if start else {}]
        affordable = JUDGING_SHARE * self._affordable_tokens * CHARACTERS_A_TOKEN
        study = plan_study(
            examples, dev, task, memories, settings.max_drop, settings.seed, affordable
        )
        start = self._fitted(start, study) if start else self._published_student(study)
        known = source.described.record.get("settings", {})
        usual = "macro_f1" if is_skewed(np.bincount(study.classes)) else "accuracy"
        metric = metric_name(settings.metric or known.get("metric", usual))
        subject = Classes(task, study.classes, metric, known.get("min_precision"))
        note(
            f"Method: {self.method}. It may lose {settings.max_drop:g} of 100 points of {metric}, "
            f"and take {settings.time:g} s."
        )
        parts = study.choice, study.check
        judge = Judge(
            source.compact(), subject, study.texts, parts, settings.max_drop, self.hardware.threads
        )
        texts, labelled = self._material(study, corpora if settings.losses else ())
        if not source.int8:
            sample = source.described.tokenize(texts[:1000])
            rounded = quantised(source, sample, np.arange(len(sample)), self.hardware.device)
            judge.teacher = judge.measure("the source in int8", rounded.compact())
        if settings.losses:
            self._train(judge, study, texts, labelled, start)
        verdict = judge.decide(settings.fallback)
        from_start = start if verdict.chosen not in (judge.source, judge.teacher) else None
        return self._finish(verdict, subject, study, texts if settings.losses else [], from_start)

    def _material(self, study: Study, corpora: Sequence[Corpus]) -> tuple[list[Text], np.ndarray]:
        """The texts to learn from, no more than there is time for, and each one's row or -1."""
        room = min(MOST_CHARACTERS, self._affordable_tokens * CHARACTERS_A_TOKEN)
        sizes = np.cumsum([sum(map(len, study.texts[row])) for row in study.train])
        rows = study.train[: max(1000, np.searchsorted(sizes, room))]
        extra: list[Text] = []
        if corpora:
            task = self.source.described.config.task
            columns = task.columns.text if task and task.columns else ()
            extra = unlabelled_texts(corpora, study, columns, int(TEACHING_SHARE * room))
            note(f"The corpus adds {len(extra):,} unlabelled texts.")
        labelled = np.r_[rows, np.full(len(extra), -1)]
        order = np.random.default_rng(self.settings.seed).permutation(len(labelled))
        texts = [*(study.texts[row] for row in rows), *extra]
        return [texts[index] for index in order], labelled[order]

    def _train(
        self,
        judge: Judge,
        study: Study,
        texts: list[Text],
        labelled: np.ndarray,
        start: Checkpoint | None,
    ) -> None:
        settings, teacher, hardware = self.settings, self.source.checkpoint(), self.hardware
        identity = {
            "data": hashlib.sha256(
                repr((texts, study.classes[labelled].tolist())).encode()
            ).hexdigest(),
            "model": teacher.fingerprint(),
            "student": start and start.fingerprint(),
            **settings.model_dump(exclude=FREE_SETTINGS),
        }
        store = RunStore(self.scratch / "pool.safetensors", identity, overwrite=self.overwrite)
        # The last candidates and the check take about as long as scoring the source twice.
        closing = SECONDS_TO_FINISH + 2 * len(study.held_out) / judge.teacher.texts_per_second
        deadline = self.deadline - closing
        if store.started:
            state, progress = store.load()
            pool, deadline = Pool.restored(state), deadline - progress["seconds"]
        else:
            pool, seconds = self._ask(judge.teacher.bundle, texts, labelled, deadline)
            store.save(pool.state(), {"seconds": seconds})
        tokens = int(
            np.clip(
                SAMPLE_SHARE * self._affordable_tokens, FEWEST_SAMPLE_TOKENS, MOST_SAMPLE_TOKENS
            )
        )
        watched = [study.texts[row] for row in study.choice], study.choice
        identity["pool"] = len(pool.outputs)
        shop = Workshop(
            teacher,
            pool,
            judge.subject,
            watched,
            settings,
            hardware,
            self.scratch,
            identity,
            tokens,
        )
        Stages(shop, judge, texts, deadline).run(start)

    def _ask(
        self, teacher: Bundle, texts: list[Text], labelled: np.ndarray, deadline: float
    ) -> tuple[Pool, float]:
        settings, config, began = self.settings, teacher.described.config, time.monotonic()
        one_window = settings.matches or settings.technique in (
            "search",
            "mixed_vocabulary",
            "exits",
        )
        limit = min(config.window, config.max_length or config.window) if one_window else None
        device = str(self.hardware.device)
        pool = teach(
            Model(teacher, device, "auto", self.hardware.threads),
            teacher.described.tokenize(texts, limit),
            labelled,
            settings.copies,
            settings.seed,
            began + TEACHING_SHARE * (deadline - began),
        )
        note(f"The teacher answered {len(pool.outputs):,} texts, augmented ones included.")
        return pool, time.monotonic() - began

    def _published_student(self, study: Study) -> Checkpoint | None:
        """A small pre-trained model beats a large one cut to its size (Turc et al. 2019)."""
        described = self.source.described
        large = shapes.work(described.config.network) >= LARGE * ENGLISH_WORK
        if not (self.settings.pretrained and large and described.tokenizer.size == ENGLISH_TOKENS):
            return None
        try:
            start = self._fitted(read_checkpoint(ENGLISH), study)
        except InputError as error:
            warn(f"{error} The student is cut from the model itself.")
            return None
        note(f"The student starts from {ENGLISH}. --set pretrained=false cuts it from the model.")
        return start

    def _fitted(self, start: Checkpoint, study: Study) -> Checkpoint:
        """Another encoder, with the source's tokenizer and task, and a head of zeros."""
        source, network = self.source.described, start.config.network
        sample = study.texts[:: 1 + len(study.texts) // 200]
        start.config = start.config.but(
            window=min(source.config.window, network.encoder.max_tokens),
            max_length=source.config.max_length,
        )
        ours, theirs = start.tokenize(sample), source.tokenize(sample)
        same = np.array_equal(ours.ids, theirs.ids) and np.array_equal(
            ours.segments, theirs.segments
        )
        fits = start.config.window == source.config.window and network.encoder.is_plain
        if not (same and fits and start.tokenizer.size == source.tokenizer.size):
            raise InputError(
                f"{start.name} cannot be the student: it needs the model's vocabulary, whole "
                f"attention layers, and room for {source.config.window} tokens."
            )
        assert source.config.network.head
        outputs = source.config.network.head.outputs
        head = {
            "head.output.weight": torch.zeros(outputs, network.encoder.width),
            "head.output.bias": torch.zeros(outputs),
        }
        student = replace(
            start, config=source.config.but(family=start.config.family), tokenizer=source.tokenizer
        )
        return shapes.with_network(
            student, shapes.with_new_head(network, outputs), start.weights | head
        )

    def _finish(
        self,
        verdict: Verdict,
        subject: Classes,
        study: Study,
        trained: list[Text],
        start: Checkpoint | None,
    ) -> Bundle:
        chosen, source = verdict.chosen.bundle, self.source
        config, metrics = subject.concluded(chosen.described.config, verdict.scores, study.held_out)
        memory = replace(source.described, private=as_tensors(source.private))
        private = remember_rows(memory, trained, [study.texts[row] for row in study.held_out])
        record = source.described.record | {
            "plmforge": plmforge.__version__,
            "base_model": source.described.origin and source.described.origin.model_dump(),
            "rows": {"train": len(study.train), "dev": len(study.held_out)},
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
        described = replace(
            chosen.described, config=config, record=record, origin=source.described.origin
        )
        return replace(
            chosen, described=described, private={k: t.numpy() for k, t in private.items()}
        )

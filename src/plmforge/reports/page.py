"""`report.html`: one file, without scripts or outside assets."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from plmforge.reports import figures
from plmforge.reports.judged import Judged
from plmforge.reports.uncertainty import interval
from plmforge.support.console import Said
from plmforge.support.pages import templates
from plmforge.support.wording import metric_text

# For 95%, from the 16 or more parts of a held-out text.
STANDARD_ERRORS = 2.1


@dataclass(frozen=True)
class Report:
    verb: str
    name: str
    command: str
    said: Said
    record: Mapping[str, Any]
    judged: Mapping[str, Judged] = field(default_factory=dict)
    against: Mapping[str, Any] | None = None

    def write(self, path: Path) -> None:
        environment, record = templates("plmforge.reports"), self.record
        environment.filters |= {"metric": metric_text, "number": lambda value: f"{value:,.0f}"}
        compression = record.get("compression")
        page = environment.get_template("report.html").render(
            report=self,
            record=record,
            version=version("plmforge"),
            tasks=[self._task(name, own) for name, own in self.judged.items()],
            loss=None if self.judged else self._loss(),
            curves=figures.learning_curves(record) if self.verb != "compress" else [],
            compression=compression and compression | {"chart": figures.candidates(compression)},
            warnings=[
                *dict.fromkeys(text for level, text in self.said if level >= logging.WARNING)
            ],
            notes=[text for level, text in self.said if level < logging.WARNING],
        )
        path.write_text(page, encoding="utf-8", errors="replace")

    def _task(self, name: str, judged: Judged) -> dict[str, Any]:
        return {
            "name": name,
            "judged": judged,
            "headline": _headline(
                judged.metric, judged.score, interval(judged), self._baselines(judged)
            ),
            "charts": figures.calibration(judged),
            "confusions": figures.confusions(judged),
            "labels": sorted(judged.per_label.items(), key=lambda item: item[1]["f1"]),
            "suspects": judged.suspects(),
        }

    def _baselines(self, judged: Judged) -> dict[str, float]:
        record, found = self.record, dict[str, float]()
        if self.against:
            found["The old model"] = self.against["old"]
        if compression := record.get("compression"):
            before = compression.get("source", compression["candidates"][0]["score"])
            found["Before compression"] = math.log(before) if judged.metric == "loss" else before
        if self.verb == "train":
            if judged.metric in (baseline := record.get("baseline") or {}):
                found["TF-IDF and a linear model"] = baseline[judged.metric]
            first = record["history"][0]
            if judged.metric == "loss":
                found["Before training"] = first["loss"]
            elif record.get("metric") == judged.metric and first["metric"] is not None:
                writes = "loss_before" in record or judged.rows.kind == "embedding"
                found["Before training" if writes else "With the encoder frozen"] = first["metric"]
        return found | judged.baselines

    def _loss(self) -> dict[str, Any]:
        """For a run that has no labelled rows."""
        record, metrics = self.record, self.record["metrics"]
        if "reward" in metrics:
            return _headline(
                "reward", metrics["reward"], None, {"Before": metrics["reward_before"]}
            )
        best = (e for e in record.get("history", ()) if e["step"] == record["best_step"])
        loss, margin = metrics["loss"], STANDARD_ERRORS * next(best, record).get("noise", 0)
        before = {"Before training": record["loss_before"]} if "loss_before" in record else {}
        return _headline("loss", loss, (loss - margin, loss + margin) if margin else None, before)


def _headline(
    metric: str, score: float, ends: tuple[float, float] | None, baselines: dict[str, float]
) -> dict[str, Any]:
    whole = max(1e-9, score, *(ends or ()), *baselines.values(), 0 if metric == "loss" else 1)
    return {"metric": metric, "score": score, "ends": ends, "baselines": baselines, "whole": whole}

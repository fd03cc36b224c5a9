"""Saves a finished model together with its report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.folder import PRIVATE_FILE, write_bundle
from plmforge.reports.command import command_line
from plmforge.reports.page import Report
from plmforge.support.console import Said

REPORT_FILE = "report.html"


@dataclass(frozen=True)
class Call:
    job: Callable[..., Any]
    arguments: Mapping[str, Any]
    said: Said

    def write(self, bundle: Bundle, folder: Path) -> None:
        write_bundle(bundle, folder)
        model, arguments = bundle.described, dict(self.arguments)
        base, chose_base = model.origin, self.job.__name__ == "train" and not arguments["model"]
        if chose_base and base and base.commit:  # The default may change.
            arguments["model"] = f"{base.name.partition('@')[0]}@{base.commit}"
        name, command = Path(arguments["out"]).resolve().name, command_line(self.job, arguments)
        report = Report(self.job.__name__, name, command, self.said, model.record, model.judged)
        report.write(folder / REPORT_FILE)
        model.judged = {}
        # git and the Hub's uploader then leave out the two files that tell of the data.
        (folder / ".gitignore").write_text(f"{REPORT_FILE}\n{PRIVATE_FILE}\n", encoding="utf-8")

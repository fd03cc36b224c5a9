"""The command that scores a model."""

import json
from itertools import zip_longest
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

import plmforge
from plmforge.cli import options as shared
from plmforge.cli.output import print_comparison, print_labels, print_metrics

USUAL_FILES = {"--report": "report.html", "--errors": "errors.csv"}


class NamesItsFiles(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [
            f"{word}={USUAL_FILES[word]}" if word in USUAL_FILES and after[:2] == "--" else word
            for word, after in zip_longest(args, args[1:], fillvalue="--")
        ]
        return super().parse_args(ctx, words)


def evaluate(
    model: shared.Model,
    data: Annotated[list[str], Argument(help="Labelled files or folders.")],
    text_column: shared.TextColumn = None,
    pair_column: shared.PairColumn = None,
    label_column: shared.LabelColumn = None,
    max_length: shared.MaxLength = None,
    num_beams: shared.Beams = None,
    against: Annotated[
        str | None, Option(metavar="OLD", help="A model to compare with, row by row.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="To compare and report by. By default, its own.")
    ] = None,
    errors: Annotated[
        str | None, Option(metavar="[FILE]", help="Write the likely mislabels, to errors.csv.")
    ] = None,
    report: Annotated[
        str | None, Option(metavar="[FILE]", help="Write a page, to report.html.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files.")] = False,
    as_json: shared.Json = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Score a model on labelled text, or a language model on any text."""
    options = dict(locals())
    del options["as_json"]
    result = plmforge.evaluate(**options)
    if as_json:
        print(json.dumps(result))
        return
    unit = "tokens" if {"loss", "perplexity"} >= result["metrics"].keys() else "rows"
    print(f"{result['task']}, {result['count']:,} {unit}")
    print_metrics(result["metrics"])
    print_labels(result.get("per_label", {}))
    if "against" in result:
        print_comparison(result["against"])

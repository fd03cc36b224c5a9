"""The commands. Each passes its options, under the same names, to the job of the same name."""

import json
import signal
import sys
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import plmforge
from plmforge.cli import options as shared
from plmforge.cli.output import print_metrics, print_report

app = Typer(
    help="From text and labels to a small, fast, accurate model.\n\n"
    "Start with: plmforge train data.csv --out model",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"plmforge {plmforge.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _without(arguments: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key != name}


@app.command()
def train(
    data: Annotated[
        list[str], Argument(help="Labelled files, or a folder with one for each class.")
    ],
    out: shared.OutFolder,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="The base model. By default, one that fits the text."),
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="classification.")] = None,
    dev: Annotated[
        str | None, Option(metavar="FILE", help="Rows to score on. By default, held out.")
    ] = None,
    text_column: shared.TextColumn = None,
    pair_column: shared.PairColumn = None,
    label_column: shared.LabelColumn = None,
    group_column: Annotated[
        str | None, Option(metavar="NAME", help="Keep each group on one side of the split.")
    ] = None,
    time_column: Annotated[
        str | None, Option(metavar="NAME", help="Hold out the latest rows.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="accuracy, macro_f1, weighted_f1, balanced_accuracy or mcc."),
    ] = None,
    class_weights: Annotated[
        bool, Option("--class-weights", help="Make each class count equally.")
    ] = False,
    min_precision: Annotated[
        float | None, Option(metavar="P", help="Give no label when too unsure to reach P.")
    ] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="0 trains the head alone.")] = None,
    time: Annotated[str | None, Option(metavar="LIMIT", help="Such as 90s, 5m or 1h.")] = None,
    lr: Annotated[float | None, Option(metavar="RATE", help="The peak learning rate.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows in a step.")] = None,
    max_length: shared.MaxLength = None,
    seed: Annotated[int | None, Option(metavar="N", help="By default, 0.")] = None,
    set: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Any other setting. Repeatable.")
    ] = None,
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Fine-tune a classifier on labelled text."""
    print_report(plmforge.train(**locals()).report, out)


@app.command()
def evaluate(
    model: shared.Model,
    data: Annotated[list[str], Argument(help="Labelled files or folders.")],
    text_column: shared.TextColumn = None,
    pair_column: shared.PairColumn = None,
    label_column: shared.LabelColumn = None,
    max_length: shared.MaxLength = None,
    as_json: shared.Json = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Score a model on labelled text."""
    result = plmforge.evaluate(**_without(locals(), "as_json"))
    if as_json:
        print(json.dumps(result))
    else:
        print(f"{result['task']}, {result['count']:,} rows")
        print_metrics(result["metrics"])


@app.command()
def predict(
    model: shared.Model,
    data: shared.Texts = None,
    text: shared.Text = None,
    text_pair: shared.TextPair = None,
    text_column: shared.TextColumn = None,
    pair_column: shared.PairColumn = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Add the K best labels.")] = None,
    max_length: shared.MaxLength = None,
    out: Annotated[
        str, Option(metavar="FILE", help="A .csv, .tsv, .jsonl, .json, .parquet or .xlsx file.")
    ] = "-",
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Label texts, and print one line of JSON for each."""
    plmforge.predict(**locals())


@app.command()
def embed(
    model: shared.Model,
    data: shared.Texts = None,
    text: shared.Text = None,
    text_pair: shared.TextPair = None,
    text_column: shared.TextColumn = None,
    pair_column: shared.PairColumn = None,
    pooling: Annotated[
        str | None, Option(metavar="NAME", help="mean, first, max or none. By default, its own.")
    ] = None,
    max_length: shared.MaxLength = None,
    out: Annotated[str, Option(metavar="FILE", help="A .npy or .jsonl file.")] = "-",
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Turn texts into vectors."""
    plmforge.embed(**locals())


@app.command()
def export(
    model: shared.Model,
    out: shared.OutFolder,
    format: Annotated[str, Option(metavar="NAME", help="The target.")] = "transformers",
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Write a model for use in transformers."""
    print(f"Saved {plmforge.export(**locals())}.")


@app.command()
def systems(
    as_json: shared.Json = False,
    device: Annotated[str, Option(hidden=True)] = "auto",
    precision: Annotated[str, Option(hidden=True)] = "auto",
    threads: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """List the published systems that work today."""
    if as_json:
        print(json.dumps(plmforge.systems()))
        return
    for system in plmforge.systems():
        print(f"{system['name']:<12} {', '.join(system['levels']):<8} {system['command']}")


@app.command()
def demo(
    out: shared.OutFolder = "plmforge-demo",
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Train and try a classifier on Python's own docstrings."""
    model = plmforge.demo(**locals())
    from plmforge.jobs.demo import TEXTS_TO_TRY

    print_report(model.report, f"{out}/model")
    print()
    for text, prediction in zip(TEXTS_TO_TRY, model.predict(TEXTS_TO_TRY), strict=True):
        print(f"{prediction['label']:<12} {prediction['score']:.2f}  {text}")
    print(
        f'\nTry your own: plmforge predict {out}/model --text "Send the message to its recipients."'
    )


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    # Unwind on SIGTERM as on Ctrl-C, so that drafts are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="plmforge")
    except (plmforge.InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, plmforge.InputError) else 1)

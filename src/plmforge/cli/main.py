"""The commands. Each passes its options, under the same names, to the job of the same name."""

import json
import signal
import sys
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import plmforge
from plmforge.cli import options as shared
from plmforge.cli.evaluate import NamesItsFiles, evaluate
from plmforge.cli.generate import generate
from plmforge.cli.output import (
    print_compression,
    print_coverage,
    print_metrics,
    print_pretraining,
    print_report,
    print_saved,
    print_vocabulary,
)
from plmforge.cli.serve import serve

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
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="classification, multilabel, regression, ner, qa, choice, embedding, rerank, "
            "extract, seq2seq or lm. By default, what the file shows.",
        ),
    ] = None,
    dev: Annotated[
        str | None, Option(metavar="FILE", help="Rows to score on. By default, held out.")
    ] = None,
    corpus: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Domain text to adapt to first. Repeatable.")
    ] = None,
    compress: Annotated[
        bool, Option("--compress", help="Then make it as fast as --max-drop allows.")
    ] = False,
    max_drop: shared.MaxDrop = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A way to transfer or compress, such as lora. Repeatable."),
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
    metric: shared.Metric = None,
    class_weights: Annotated[
        bool, Option("--class-weights", help="Make each class count equally.")
    ] = False,
    min_precision: Annotated[
        float | None, Option(metavar="P", help="Give no label when too unsure to reach P.")
    ] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="0 trains the head alone.")] = None,
    time: shared.Time = None,
    lr: shared.Rate = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows in a step.")] = None,
    max_length: shared.MaxLength = None,
    seed: shared.Seed = None,
    set: shared.Settings = None,
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Fine-tune a model on labelled text."""
    print_report(plmforge.train(**locals()).report, out)


@app.command()
def compress(
    model: shared.Model,
    data: Annotated[list[str], Argument(help="Labelled files, such as those it was trained on.")],
    out: shared.OutFolder,
    max_drop: shared.MaxDrop = None,
    method: shared.Method = None,
    student: Annotated[
        str | None, Option(metavar="NAME", help="A smaller encoder to start the student from.")
    ] = None,
    dev: Annotated[
        str | None, Option(metavar="FILE", help="Rows to judge on. By default, those unseen.")
    ] = None,
    corpus: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Unlabelled text to learn from. Repeatable.")
    ] = None,
    text_column: shared.TextColumn = None,
    pair_column: shared.PairColumn = None,
    label_column: shared.LabelColumn = None,
    metric: shared.Metric = None,
    time: Annotated[str | None, Option(metavar="LIMIT", help="By default, 5m.")] = None,
    seed: shared.Seed = None,
    set: shared.Settings = None,
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Make a model as fast as a budget of accuracy allows."""
    report = plmforge.compress(**locals()).report
    print_compression(report["compression"])
    print_saved(report, out)
    print_coverage(report)


app.command(cls=NamesItsFiles)(evaluate)


@app.command()
def predict(
    model: shared.Model,
    data: shared.Texts = None,
    text: shared.Text = None,
    text_pair: shared.TextPair = None,
    text_column: shared.TextColumn = None,
    pair_column: shared.PairColumn = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Add the K best answers.")] = None,
    uncertain: Annotated[
        int | None, Option(metavar="N", help="Keep only N varied rows, the best to label next.")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="A,B,C", help="Choose among these, without training.")
    ] = None,
    template: Annotated[
        str | None, Option(metavar="TEXT", help="Words each label, as in 'It is about {}.'")
    ] = None,
    examples: Annotated[
        str | None,
        Option(metavar="FILE", help="Labelled rows for a generating model to read first."),
    ] = None,
    keyphrases: Annotated[int | None, Option(metavar="N", help="Find N in each text.")] = None,
    max_length: shared.MaxLength = None,
    out: shared.OutRows = "-",
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Answer for texts or fill their masks, and print one line of JSON for each."""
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
        str | None, Option(metavar="NAME", help="mean, first, max, sbert-wk or none.")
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


app.command()(generate)
app.command()(serve)


@app.command()
def export(
    model: shared.Model,
    out: shared.OutFolder,
    format: Annotated[str, Option(metavar="NAME", help="transformers or onnx.")] = "transformers",
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Write a model for use in transformers or in ONNX Runtime."""
    print(f"Saved {plmforge.export(**locals())}.")


@app.command()
def pretrain(
    corpus: shared.Corpus,
    out: shared.OutFolder,
    recipe: Annotated[
        str | None,
        Option(metavar="NAME", help="A name from `systems`, or a TOML file. By default, fast."),
    ] = None,
    size: Annotated[
        str | None, Option(metavar="NAME", help="tiny (the default), small, base or large.")
    ] = None,
    vocab: Annotated[
        str | None, Option(metavar="DIR", help="A vocabulary, a model that has one, or a kind.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="A model to continue.")] = None,
    teacher: Annotated[str | None, Option(metavar="NAME", help="A model to learn from.")] = None,
    dev: Annotated[
        str | None, Option(metavar="TEXT", help="Text to score on. By default, held out.")
    ] = None,
    text_column: shared.TextColumn = None,
    steps: Annotated[int | None, Option(metavar="N", help="A budget in steps.")] = None,
    tokens: Annotated[str | None, Option(metavar="N", help="A budget such as 20M.")] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="A budget in passes.")] = None,
    time: shared.Time = None,
    lr: shared.Rate = None,
    length: Annotated[int | None, Option(metavar="N", help="Tokens in an example.")] = None,
    clean: shared.Clean = False,
    seed: shared.Seed = None,
    set: shared.Settings = None,
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Pre-train a model on raw text, from scratch or from a model."""
    print_pretraining(plmforge.pretrain(**locals()).report, out)


@app.command()
def vocab(
    corpus: shared.Corpus,
    out: shared.OutFolder,
    kind: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="byte-bpe (the default), wordpiece, bpe, unigram, sentencepiece or characters.",
        ),
    ] = None,
    size: Annotated[
        int | None, Option(metavar="N", help="Tokens in all (8,192), or tokens to add (1,000).")
    ] = None,
    extend: Annotated[
        str | None, Option(metavar="MODEL", help="Add the text's words to this model.")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore letter case.")] = False,
    text_column: shared.TextColumn = None,
    clean: shared.Clean = False,
    overwrite: shared.Overwrite = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Train a vocabulary, or extend a model's."""
    print_vocabulary(plmforge.vocab(**locals()), out)


@app.command()
def run(
    file: Annotated[str, Argument(help="A TOML file with a table for each stage.")],
    out: Annotated[
        str | None, Option(metavar="DIR", help="By default, named after the file.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Run every stage again.")] = False,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Run a chain of stages, and skip those whose inputs have not changed."""
    for name, stage in plmforge.run(**locals()).items():
        print(f"{name}: {stage['out'] or stage['verb']}{' (unchanged)' * stage['skipped']}")
        print_metrics(stage["metrics"] or {})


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
        print(f"{system['name']:<22} {', '.join(system['levels']):<14} {system['command']}")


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
        f"\nOr in a browser: plmforge serve {out}/model"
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

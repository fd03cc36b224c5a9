"""Each recipe at equal time, and domain adaptation, judged by loss and by fine-tuned scores."""

from pathlib import Path
from statistics import fmean, stdev

from benchmarks.harness import Harness, Result, print_table
from benchmarks.pretraining import shared_setup
from benchmarks.sets import prepare

SECONDS, FIRST_STAGE, DISTIL_SECONDS = 45, 15, 30
RECIPES = (
    "fast modernbert roberta bert stackbert lamb albert spanbert structbert electra "
    "token-substitution swapped-words"
).split()
# The share of the training rows, and the epochs.
TASKS = {"banking77": (0.25, 3)}
FINE_TUNING_RATE = 1e-3
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _accuracy(result: Result) -> float:
    return 100 * result["hits"].count("1") / len(result["hits"])


def run(harness: Harness, data: Path, precision: str) -> None:
    corpus, work = shared_setup(harness, data)
    folders = {name: prepare(data, name, harness.work, share=TASKS[name][0]) for name in TASKS}

    def pretrain(name: str, **options: object) -> tuple[str, Result]:
        out = str(harness.work / "models" / name.replace(" ", "-"))
        options = options if "model" in options else {"vocab": work, **options}
        return out, harness.run(
            "pretraining.pretrain", corpus=corpus, out=out, work=work, **options
        )

    def row(name: str, **options: object) -> list[str]:
        model, result = pretrain(name, **options)
        scores = [
            harness.run(
                "pretraining.fine_tune",
                folder=folders[task],
                model=model,
                epochs=epochs,
                lr=FINE_TUNING_RATE,
            )
            for task, (_, epochs) in TASKS.items()
        ]
        others = [
            f"{k} {v:.2f}" for k, v in result["metrics"].items() if k not in ("loss", "masked")
        ]
        loss = f"{result['loss']:.2f}" if "loss" in result else ""
        return [
            name,
            f"{result['tokens']:,}",
            loss,
            ", ".join(others),
            *(f"{_accuracy(s):.1f}" for s in scores),
        ]

    rows = [row(f"no pre-training {name}", recipe=name, steps=0) for name in ("modernbert", "bert")]
    rows += [row(name, recipe=name, time=SECONDS) for name in RECIPES]
    # The first stage counts toward the time.
    rest = SECONDS - FIRST_STAGE
    shallow, _ = pretrain("shallow", time=FIRST_STAGE, set={"architecture.layers": 2})
    rows += [
        row("fast stacked", time=SECONDS, set={"doublings": [0.3]}),
        row("knowledge-inheritance", recipe="knowledge-inheritance", teacher=shallow, time=rest),
        row("layer-duplication", recipe="layer-duplication", model=shallow, time=rest),
        row("fast cleaned", time=SECONDS, clean=True),
        row("fast 120", time=120, precision=precision),
    ]
    print_table(["Recipe", "Tokens", "Masked loss", "Other losses", *TASKS], rows)


def adaptation(harness: Harness, data: Path) -> None:
    folder = prepare(data, "chemprot", harness.work)
    abstracts = data / "pubmed_abstracts"
    models, rows = {"none": (MINILM, "")}, []
    for recipe, corpus, seconds in (
        ("dapt", abstracts / "train.txt.gz", 200),
        ("tapt", Path(folder, "train.jsonl"), 60),
    ):
        out = str(harness.work / "models" / recipe)
        options = {"recipe": recipe, "model": MINILM, "time": seconds}
        result = harness.run("pretraining.pretrain", corpus=str(corpus), out=out, **options)
        models[recipe] = out, f"{result['loss_before']:.2f} to {result['metrics']['loss']:.2f}"
    for name, (model, losses) in models.items():
        options = {"folder": folder, "model": model, "epochs": 1}
        seeds = [] if name == "tapt" else range(3)
        runs = [harness.run("pretraining.fine_tune", seed=seed, **options) for seed in seeds]
        scores = list(map(_accuracy, runs))
        mean = f"{fmean(scores):.1f} ± {stdev(scores) / len(scores) ** 0.5:.1f}" if runs else ""
        rows.append([name, losses, mean, ", ".join(f"{score:.1f}" for score in scores)])
    print_table(["Adaptation", "Held-out loss", "Test accuracy", "Each seed"], rows)


def distillation(harness: Harness, data: Path) -> None:
    """Each student of MiniLM beside the same student untrained, both then fine-tuned."""
    corpus, _ = shared_setup(harness, data)
    folder, rows = prepare(data, "banking77", harness.work, share=0.25), []
    # DistilBERT's teacher needs a masked-word head, which the adaptation suite gives MiniLM.
    with_head = str(harness.work / "models" / "dapt")
    for recipe in "distilbert", "tinybert", "minilm", "bert-48", "bert-192":
        options = {"recipe": recipe, "teacher": with_head if recipe == "distilbert" else MINILM}
        options |= {} if recipe == "distilbert" else {"set": {"architecture.layers": 3}}
        scores = []
        for name, budget in ("untrained", {"steps": 0}), ("distilled", {"time": DISTIL_SECONDS}):
            out = str(harness.work / "models" / f"{recipe}-{name}")
            result = harness.run(
                "pretraining.pretrain", corpus=corpus, out=out, **options, **budget
            )
            tuned = harness.run("pretraining.fine_tune", folder=folder, model=out, epochs=1)
            scores.append(f"{_accuracy(tuned):.1f}")
        losses = f"{result['loss_before']:.2f} to {result['metrics']['loss']:.2f}"
        rows.append([recipe, f"{result['tokens']:,}", losses, *scores])
    print_table(["Recipe", "Tokens", "Held-out loss", "Untrained", "Distilled"], rows)

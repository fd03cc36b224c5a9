"""`embed` beside sentence-transformers, and compressed taggers and encoders beside int8 peers."""

from importlib.util import find_spec
from pathlib import Path

from benchmarks.accuracy import MODEL
from benchmarks.harness import Harness, print_table
from benchmarks.inference import PEERS
from benchmarks.task_sets import prepare
from benchmarks.tasks import PLANS, ours

COMPRESSED = {"ner": "ncbi_disease", "embedding": "stsb"}


def _source(harness: Harness, data: Path, task: str) -> tuple[dict, str]:
    """The model that the accuracy suite trained, and its conversion for the peers."""
    [plan] = [plan for plan in PLANS if (plan.name, plan.task) == (COMPRESSED[task], task)]
    arguments = ours(harness, data, plan, {"device": "cpu", "precision": "fp32"}, 0)["arguments"]
    names = {"model": arguments["out"], "folder": arguments["folder"]}
    harness.run("task_speed.convert", converted=(converted := f"{names['model']}-peers"), **names)
    return names | {"task": task}, converted


def embed(harness: Harness, data: Path) -> None:
    names, converted = _source(harness, data, "embedding")
    published = {"model": MODEL, "folder": names["folder"]}
    sides = {
        "sentence-transformers": harness.run("task_speed.sentence_transformers", **published),
        "plmforge": harness.run("task_speed.ours", task="embedding", **published),
        "plmforge, int8": harness.run(
            "task_speed.ours", task="embedding", precision="int8", **published
        ),
        "Fine-tuned: plmforge": harness.run("task_speed.ours", **names),
        "Fine-tuned: plmforge, fp32": harness.run("task_speed.ours", precision="fp32", **names),
    }
    if find_spec("optimum"):  # It needs an older transformers, so no extra installs it.
        own = published | {"model": f"{converted}/transformers", "backend": "openvino"}
        sides["Fine-tuned: its OpenVINO back end"] = harness.run(
            "task_speed.sentence_transformers", **own
        )
    for name in "OpenVINO", "OpenVINO, fp32":
        sides[f"Fine-tuned: {name}"] = harness.run(
            "task_speed.peer", name=name, converted=converted, **names
        )
    usual = sides["sentence-transformers"]["texts_per_second"]
    rows = [
        [
            name,
            f"{r['texts_per_second']:,.0f}",
            f"{r['texts_per_second'] / usual:.2f}",
            f"{r['score']:.1f}",
        ]
        for name, r in sides.items()
    ]
    print_table(["Side", "Texts/s", "Ratio", "Spearman on STS-B"], rows)


def budget(harness: Harness, data: Path) -> None:
    rows = []
    for task, name in COMPRESSED.items():
        names, converted = _source(harness, data, task)
        whole, out = prepare(data, name, task, harness.work, 10**6), f"{names['model']}-small"
        files = [f"{whole}/train.jsonl", f"{whole}/dev.jsonl"]
        made = harness.run("task_speed.compress", model=names["model"], out=out, data=files)
        [chosen] = [each for each in made["candidates"] if each["chosen"]]
        peers = [
            harness.run("task_speed.peer", name=n, converted=converted, **names) for n in PEERS
        ]
        source, small = (
            harness.run("task_speed.ours", **names | {"model": m}) for m in (names["model"], out)
        )
        fastest = max(peer["texts_per_second"] for peer in peers)
        rows.append(
            [
                f"{task}: {name}",
                chosen["name"],
                f"{fastest:,.0f}",
                f"{small['texts_per_second'] / fastest:.1f}",
                f"{chosen['check']['high']:.2f}" if chosen["check"] else "",
                f"{source['score']:.2f}",
                f"{source['score'] - small['score']:.2f}",
            ]
        )
    header = ["Task", "Model saved", "Fastest peer, texts/s", "× that", "Bound"]
    print_table([*header, "Source on test", "Drop on test"], rows)

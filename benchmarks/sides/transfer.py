"""Runs of the transfer methods. Each row is a system, its task and score, and its baseline's."""

import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

from scipy.stats import spearmanr

import plmforge
from benchmarks.accuracy import MODEL
from benchmarks.harness import Result
from benchmarks.sets import hits, load, read_split
from benchmarks.task_sets import json_lines
from plmforge.tasks.extraction import rouge, sentences_of

BERT, DISTILBERT = "google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"
DEV_ROWS, TEST_ROWS, UNLABELLED_ROWS = 100, 600, 200
SCRATCH = tempfile.TemporaryDirectory()


def _fit(data, model: str = MODEL, **options) -> str:
    out = tempfile.mkdtemp(dir=SCRATCH.name)
    plmforge.train(data, model=model, out=out, **options)
    return out


def _score(model: str, rows: list[dict], **machine) -> float:
    return 100 * next(iter(plmforge.evaluate(model, rows, **machine)["metrics"].values()))


def _test(folder: str, count: int = TEST_ROWS) -> list[dict]:
    rows = load(folder, "test")
    return rows[:: -(-len(rows) // count)]


def methods(
    folder: str, unlabelled: str, names: list[str], split: str = "test", **options
) -> Result:
    train, dev, results = load(folder, "train"), load(folder, "dev"), {}
    corpus = Path(SCRATCH.name, "corpus.txt")
    corpus.write_text("\n".join(row["text"] for row in load(unlabelled, "train")[:UNLABELLED_ROWS]))
    judged = _test(folder) if split == "test" else dev[DEV_ROWS:]
    _fit(train, dev=dev[:8], epochs=0.1, **options)  # Imports are not timed.
    for name in names:
        more = {"corpus": corpus} if name == "pseudo-labels" else {}
        began = time.perf_counter()
        model = _fit(train, dev=dev[:DEV_ROWS], method=name, **options, **more)
        seconds = time.perf_counter() - began
        results[name] = {
            "seconds": seconds,
            "score": _score(model, judged, device=options["device"]),
        }
    return results


def stilts(data: str) -> Result:
    train, test = (read_split(Path(data, "rte"), split) for split in ("train", "dev"))
    first = _fit(read_split(Path(data, "sick"), "train")[:1000], epochs=2, label_column="label")
    options = {"dev": train[100:160], "epochs": 3, "method": "stilts"}
    ours, plain = (_score(_fit(train[:100], base, **options), test) for base in (first, MODEL))
    return {
        "rows": [("stilts", "RTE, 100 rows, after SICK: accuracy", ours, "No first task", plain)]
    }


def several(target: str, other: str) -> Result:
    files, test, settings = [], _test(target, 500), {}
    for name, folder in ("target", target), ("other", other):
        dev = Path(SCRATCH.name, f"{name}.jsonl")
        dev.write_text("\n".join(map(json.dumps, load(folder, "dev")[:100])))
        files.append(f"{name}={folder}/train.jsonl")
        settings[f"tasks.{name}.dev"] = dev
    alone = _score(_fit(f"{target}/train.jsonl", dev=settings["tasks.target.dev"], epochs=4), test)
    rows, task = [], "NCBI disease, 100 rows, with 200 of BC5CDR: F1"
    for method in "mt-dnn", "mt-clinical-bert", "mt-bert", "mt-bioner":
        model = _fit(files, method=method, epochs=4, set=settings)
        model += "#target" * bool(plmforge.load(model).config.tasks)
        rows.append((method, task, _score(model, test), "One task", alone))
    return {"rows": rows}


def cloze(folder: str) -> Result:
    train, options = load(folder, "train"), {"dev": load(folder, "dev")[:32], "epochs": 6}
    models = (_fit(train, DISTILBERT, method=method, **options) for method in ("lm-bff", None))
    ours, plain = (_score(model, _test(folder, 300)) for model in models)
    return {"rows": [("lm-bff", "SST-2, 32 rows, DistilBERT: accuracy", ours, "A new head", plain)]}


def zero_shot(folder: str) -> Result:
    test, rows = _test(folder, 300), []
    usual = 100 * max(Counter(row["label"] for row in test).values()) / len(test)
    for name, model in ("zero-shot", MODEL), ("nsp-bert", BERT):
        found = plmforge.predict(model, test, labels="negative,positive", template="A {} review.")
        right = hits([str(int(row["label"] == "positive")) for row in found], test)
        rows.append(
            (name, "SST-2: accuracy", 100 * right.count("1") / len(test), "One label", usual)
        )
    return {"rows": rows}


def subspaces(folder: str) -> Result:
    test = _test(folder, 350)

    def score(model: str, pooling: str) -> float:
        sides = ([row[key] for row in test] for key in ("text", "text_pair"))
        a, b = (plmforge.embed(model, texts, pooling=pooling) for texts in sides)
        cosines = (a * b).sum(1) / ((a * a).sum(1) * (b * b).sum(1)) ** 0.5
        return 100 * spearmanr(cosines, [row["label"] for row in test])[0]

    return {
        "rows": [
            ("sbert-wk", f"STS-B, {name}: Spearman", score(m, "sbert-wk"), "Mean", score(m, "mean"))
            for name, m in (("MiniLM", MODEL), ("BERT-base", BERT))
        ]
    }


def summaries(data: str) -> Result:
    from sklearn.feature_extraction.text import CountVectorizer

    train, test = (json_lines(Path(data, "scitldr", f"{s}.jsonl.gz")) for s in ("train", "test"))
    test = test[:150]
    ours = _score(_fit(train[:250], dev=train[250:290], method="bertsum", epochs=1), test)
    lead = 100 * fmean(rouge(sentences_of(row["text"])[0], row["summaries"])[0] for row in test)
    phrases = CountVectorizer(ngram_range=(2, 3), stop_words="english").build_analyzer()

    def in_title(row: dict, found: list[str]) -> float:
        return 100 * fmean(phrase.lower() in row["title"].lower() for phrase in found)

    found = plmforge.predict(MODEL, test, keyphrases=3)
    ranked = fmean(in_title(row, [phrase["text"] for phrase in row["keyphrases"]]) for row in found)
    counted = fmean(
        in_title(r, [p for p, _ in Counter(phrases(r["text"])).most_common(3)]) for r in test
    )
    return {
        "rows": [
            ("bertsum", "SciTLDR, 250 rows: ROUGE-1", ours, "The first sentence", lead),
            (
                "keyphrases",
                "SciTLDR: % of 3 that are in the title",
                ranked,
                "The commonest",
                counted,
            ),
        ]
    }


def clusters(folder: str) -> Result:
    train, options = load(folder, "train"), {"dev": load(folder, "dev")[:300], "epochs": 2}
    ours, plain = (
        _score(_fit(train, method=m, **options), _test(folder)) for m in ("x-bert", None)
    )
    return {"rows": [("x-bert", "GoEmotions, 1,000 rows: micro F1", ours, "No clusters", plain)]}

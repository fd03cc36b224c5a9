"""How well `evaluate --errors` and `predict --uncertain` choose rows."""

import csv
import random
import tempfile
from pathlib import Path

import plmforge
from benchmarks.harness import Result
from benchmarks.sets import by_class, read_split

ROWS, WRONG_SHARE, SHOTS, PICKS = 3000, 0.05, 5, 400


def errors(data: str, name: str) -> Result:
    """Labels are changed at random, in the training rows and in the test rows."""
    chance, parts, found = random.Random(0), {}, {}
    for split in "train", "test":
        rows = read_split(Path(data, name), split)
        rows, labels = chance.sample(rows, min(ROWS, len(rows))), {row["label"] for row in rows}
        wrong = chance.sample(range(len(rows)), round(WRONG_SHARE * len(rows)))
        for row in wrong:
            rows[row] |= {"label": chance.choice(sorted(labels - {rows[row]["label"]}))}
        parts[split] = rows, {row + 1 for row in wrong}
    with tempfile.TemporaryDirectory() as folder:
        plmforge.train(parts["train"][0], out=(model := Path(folder, "model")))
        for split, (rows, wrong) in parts.items():
            plmforge.evaluate(model, rows, errors=(path := Path(folder, f"{split}.csv")))
            with path.open(newline="") as file:
                listed = {int(row["row"]) for row in csv.DictReader(file)}
            found[split] = {
                "listed": len(listed),
                "wrong": len(wrong),
                "found": len(listed & wrong),
            }
    return found


def picks(data: str, seed: int) -> Result:
    """Test accuracy of a head on Banking77, after more rows are labelled in each of three ways."""
    train, test = (read_split(Path(data, "banking77"), split) for split in ("train", "test"))
    classes = by_class(train, seed)
    start = [row for rows in classes for row in rows[:SHOTS]]
    pool = random.Random(seed).sample([row for rows in classes for row in rows[SHOTS:]], ROWS)
    texts = [{"id": number, "text": row["text"]} for number, row in enumerate(pool)]
    with tempfile.TemporaryDirectory() as folder:

        def accuracy(name: str, added: list[dict]) -> float:
            plmforge.train(
                start + [pool[row["id"]] for row in added], out=Path(folder, name), epochs=0
            )
            return plmforge.evaluate(Path(folder, name), test)["metrics"]["accuracy"]

        found, model = {"none": accuracy("none", [])}, Path(folder, "none")
        ways = {
            "random": texts[:PICKS],
            "lowest score": sorted(plmforge.predict(model, texts), key=lambda r: r["score"])[
                :PICKS
            ],
            "uncertain": plmforge.predict(model, texts, uncertain=PICKS),
        }
        return found | {name: accuracy(name, added) for name, added in ways.items()}

import random
import string
from datetime import date, timedelta

import numpy as np
import pytest

from plmforge import InputError
from plmforge.text.cells import class_ids
from plmforge.text.columns import Columns
from plmforge.text.examples import read_examples
from plmforge.text.split import find_groups, hold_out
from plmforge.text.times import time_order


def prose(rng, words=14):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def split(rows, seed=0, **columns):
    examples = read_examples(rows, Columns(**columns))
    classes = class_ids(examples.labels, sorted(set(examples.labels)))
    return hold_out(
        examples, classes, find_groups(examples, classes), np.zeros(len(rows), bool), seed
    )


def make(labels, seed=0):
    rng = random.Random(seed)
    return [{"text": prose(rng), "label": label} for label in labels]


def test_the_split_is_stratified_and_every_class_is_trained_on():
    labels = np.array(["a"] * 1800 + ["b"] * 190 + ["c"] * 8 + ["d"] * 2 + ["e"])
    dev = split(make(labels))
    assert [dev[labels == label].sum() for label in "abcde"] == [180, 19, 1, 0, 0]
    assert (dev != split(make(labels), seed=1)).any()


@pytest.mark.parametrize("seed", range(5))
def test_near_duplicates_stay_on_one_side(seed):
    rng = random.Random(seed)
    rows = []
    for row in make("ab" * 100, seed):
        text, typo = row["text"], rng.randrange(60)
        variants = [text, text.upper() + "!!", text.replace(" ", ",  "), f"RE: {text} thanks"]
        variants += [text[:typo] + "x" + text[typo + 1 :], text.rsplit(" ", 1)[0]]
        rows += [{"text": variant, "label": rng.choice("ab")} for variant in variants]
    sides = split(rows, seed).reshape(200, 6)
    assert (sides == sides[:, :1]).all()
    assert 25 <= sides[:, 0].sum() <= 40


def test_templated_texts_still_split_and_say_so(capsys):
    text = "please tell me as soon as you can what happened to my {} number {}"
    rows = [
        {"text": text.format(kind, i % 30), "label": kind}
        for i in range(60)
        for kind in ("card", "loan")
    ]
    dev = split(rows)
    assert dev.any()
    assert (dev[:60] == dev[60:]).all()
    assert "close variants" in capsys.readouterr().err


def test_identical_rows_cannot_be_split():
    with pytest.raises(InputError, match="--dev"):
        split([{"text": label, "label": label} for label in "ab" * 20])


@pytest.mark.parametrize("groups", [3, 40])
def test_a_group_stays_on_one_side(groups):
    rows = [row | {"user": f"u{i % groups}"} for i, row in enumerate(make("aab" * 39 + "bbb" * 41))]
    sides = split(rows, group="user").reshape(-1, groups)
    assert (sides == sides[0]).all()
    assert 0 < sides.mean() < 0.4


@pytest.mark.parametrize(
    "style", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y 10:30", "%d.%m.%Y", "%b %d, %Y", "%Y%m%d"]
)
def test_the_latest_rows_are_held_out(style):
    days = random.Random(0).sample(range(100), 100)
    rows = [
        row | {"when": (date(2023, 11, 1) + timedelta(day)).strftime(style)}
        for day, row in zip(days, make("ab" * 50), strict=True)
    ]
    assert split(rows, time="when").tolist() == [day >= 80 for day in days]


@pytest.mark.parametrize(
    "values", [["01/02/2024", "03/04/2024"], ["2024-01-01", "soon"], ["Nov-23", "Jan-24"]]
)
def test_unclear_times_are_refused(values):
    with pytest.raises(InputError, match="2024-01-31"):
        time_order(values, "when")


@pytest.mark.parametrize(
    "values", [["12.2023", "01.2024"], ["12/2023", "1/2024"], ["Dec 2023", "Jan 2024"]]
)
def test_months_are_ordered_across_years(values):
    earlier, later = time_order(values, "when")
    assert earlier < later


def test_most_rows_are_never_held_out():
    rows = [row | {"year": 2023 + (i >= 10)} for i, row in enumerate(make("ab" * 50))]
    with pytest.raises(InputError, match="finer times"):
        split(rows, time="year")

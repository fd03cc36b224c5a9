"""Stages in a TOML file."""

import json
import tomllib
from pathlib import Path

import pytest

import plmforge
from plmforge import InputError
from plmforge.jobs.run import checked_stages
from tests.helpers import make_rows, write_csv
from tests.task_rows import task_rows
from tests.test_cli import invoke

STAGES = """
[vocab]
corpus = "{corpus}"
size = 300

[encoder]
verb = "pretrain"
corpus = "{corpus}"
vocab = "@vocab"
steps = 2
set = {{ length = 32, dev_tokens = 300, architecture = {{ width = 32, layers = 2, heads = 2 }} }}

[both]
verb = "train"
data = ["topics.csv", "names.jsonl"]
model = "@encoder"
method = "mt-dnn"
epochs = 0
set = {{ max_unknown = 1 }}

[compress]
model = "@both#topics"
data = "more.csv"
method = "quantization"
max-drop = 50

[evaluate]
model = "@compress"
data = "test.csv"
"""


def test_only_the_stages_whose_inputs_changed_run_again(tmp_path, corpus):
    (work := tmp_path / "work").mkdir()
    (work / "plan.toml").write_text(STAGES.format(corpus=corpus))
    for seed, name in enumerate(["topics", "more", "test"]):
        write_csv(work / f"{name}.csv", make_rows(120, seed=seed))
    (work / "names.jsonl").write_text("\n".join(map(json.dumps, task_rows("ner", 40))))

    def ran():
        return [
            name for name, stage in plmforge.run("work/plan.toml").items() if not stage["skipped"]
        ]

    assert ran() == ["vocab", "encoder", "both", "compress", "evaluate"]
    assert ran() == []
    assert "accuracy" in invoke("run", "work/plan.toml").split("evaluate (unchanged)")[1]
    write_csv(work / "more.csv", make_rows(120, seed=9))
    assert ran() == ["compress", "evaluate"]
    (work / "plan" / "compress" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        ran()


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ("[tran]", "Did you mean 'train'"),
        ("[train]\ndata = 'a.csv'\nepoch = 1", "Did you mean 'epochs'"),
        ("[train]\nepochs = 1", "needs 'data'"),
        ("[train]\ndata = 'a.csv'\nmodel = '@later'", "no earlier stage"),
        ("[train]\ndata = '.'", "would be written into"),
        ("['../up']\nverb = 'train'", "plain name"),
    ],
)
def test_every_stage_is_checked_before_the_first_runs(corpus, stage, cause):
    Path("plan.toml").write_text(f"[vocab]\ncorpus = '{corpus}'\n{stage}")
    with pytest.raises(InputError, match=cause):
        plmforge.run("plan.toml")
    assert not Path("plan").exists()


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "examples").glob("*.toml")))
def test_the_examples_are_valid(path):
    assert len(checked_stages(tomllib.loads(path.read_text()), path.name, Path("out"))) > 1

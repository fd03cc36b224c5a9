import inspect
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import plmforge
from plmforge.cli import main
from plmforge.jobs.demo import AREAS, docstring_rows
from tests.helpers import make_rows, run_command, write_csv


def invoke(*arguments):
    result = CliRunner().invoke(main.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize(
    "verb",
    "train evaluate predict embed export demo pretrain vocab compress run serve".split(),
)
def test_python_has_the_same_options(verb):
    command, function = (inspect.signature(getattr(m, verb)).parameters for m in (main, plmforge))
    assert command.keys() - {"as_json"} == function.keys()


def test_help_imports_nothing_heavy():
    code = [sys.executable, "-X", "importtime", "-m", "plmforge", "--help"]
    result = subprocess.run(code, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic", "rich"}


def test_the_main_job(base, tmp_path):
    write_csv(tmp_path / "data.csv", make_rows(90))
    printed = invoke("train", "data.csv", "--out", "model", "--model", base, "--epochs", 1)
    assert "TF-IDF baseline" in printed.splitlines()[-1]
    result = json.loads(invoke("evaluate", "model", "data.csv", "--json"))
    assert result["count"] == 90
    assert result["metrics"]["accuracy"] > 0.95
    assert "macro_f1" in invoke("evaluate", "model", "data.csv")
    lines = invoke("predict", "model", "--text", "soup bread", "--text", "goal match").splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["food", "sport"]
    assert len(json.loads(invoke("embed", "model", "--text", "soup"))["embedding"]) == 64
    assert "Saved" in invoke("export", "model", "--format", "transformers", "--out", "exported")


def test_standard_input(classifier):
    result = run_command(
        "predict", classifier, "-", input="soup, bread\n\ngoal match\n", check=True
    )
    assert [json.loads(line)["label"] for line in result.stdout.splitlines()] == [
        "food",
        None,
        "sport",
    ]


def test_bad_input_exits_with_2_and_one_line(base, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine,a\nnot, fine,b\n")
    result = run_command("train", "a.csv", "--out", "model", "--model", base)
    assert (result.returncode, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert message.startswith("Error: a.csv, line 3")


def test_systems():
    systems = json.loads(invoke("systems", "--json"))
    levels = {system["name"]: system["levels"] for system in systems}
    assert len(levels) == len(systems)
    assert levels["roberta"] == ["loads", "trains"]
    assert (levels["minilm"], levels["unigram"], levels["biobert"]) == (
        ["loads", "trains"],
        ["trains"],
        ["corpus"],
    )
    assert all(system.keys() == {"name", "levels", "command"} for system in systems)


def test_the_demo_finds_enough_text():
    labels = [row["label"] for row in docstring_rows()]
    assert all(labels.count(area) >= 50 for area in AREAS)

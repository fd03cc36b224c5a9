import logging

import pytest
from filelock import FileLock

import plmforge
from benchmarks.harness import LOCK
from tests.helpers import make_rows, save_reference


@pytest.fixture(scope="session", autouse=True)
def _never_beside_a_timing():
    with FileLock(LOCK):
        yield


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.getLogger("plmforge").setLevel(logging.INFO)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny random BERT without a head."""
    folder = tmp_path_factory.mktemp("base")
    save_reference(folder, "bert", noise=0.01, hidden_size=64, vocab_size=1100)
    return folder


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("trained") / "model"
    plmforge.train(make_rows(180), model=base, out=folder, epochs=3, precision="fp32")
    return folder

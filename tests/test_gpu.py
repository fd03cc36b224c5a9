"""The GPU path. Without a GPU, only its planning and its answer to a lack of memory are tested."""

import numpy as np
import pytest
import torch

import plmforge
from plmforge.nn import accelerated
from plmforge.nn.flash import rounded
from plmforge.nn.layout import Layout
from plmforge.nn.network import Network
from plmforge.tasks.batches import make_batch
from plmforge.tasks.objective import Term
from plmforge.training.loop import Loop
from plmforge.training.strategy import Accumulate
from tests.helpers import SMALL, make_rows, open_network, save_reference

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TEXTS = [(row["text"] * (1 + index % 3),) for index, row in enumerate(make_rows(40))]


@pytest.mark.parametrize("coarse", [False, True])
def test_every_row_of_a_rounded_pass_lies_in_a_sequence(coarse):
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(200):
        layout = Layout.of(rng.integers(1, rng.choice([20, 600]), size=rng.integers(1, 40)))
        edges, positions, longest = rounded(layout, coarse)
        lengths = np.diff(edges)
        assert lengths[: len(layout.lengths)].tolist() == layout.lengths.tolist()
        assert (edges[0], edges[-1]) == (0, len(positions))
        assert 0 <= lengths.min() <= lengths.max() <= longest
        assert len(positions) <= 1.25 * layout.total + 128
        shapes.add(len(positions))
    assert len(shapes) < 25 or not coarse


class Squares:
    """Raises as a GPU would, if a pass holds more than `room` tokens without recomputing."""

    def __init__(self, network, texts, room=np.inf, recomputing_helps=True):
        self.network, self.texts, self.sizes = network, texts, texts.sizes
        self.room, self.helps = room, recomputing_helps

    def terms(self, rows):
        return {"square": Term(len(rows))}

    def loss_sums(self, rows):
        loss = self.network.pool(make_batch(self.texts, rows, 10**6))[:, :7].square().sum()
        room = self.room * (20 if self.network.encoder.recompute and self.helps else 1)
        if self.sizes[rows].sum() > room:
            loss.backward()
            raise torch.OutOfMemoryError
        return {"square": loss}


def gradient(network, objective, rows, pass_tokens=10**6):
    network.zero_grad()
    Accumulate(network, pass_tokens)(objective, rows)
    return torch.cat([weight.grad.float().flatten().cpu() for weight in network.parameters()])


@pytest.mark.parametrize("room", [200, 10])
def test_passes_shrink_to_fit_memory_and_give_the_same_gradient(tmp_path, room):
    save_reference(tmp_path, "bert")
    (source, network), rows = open_network(tmp_path), np.arange(len(TEXTS))
    texts = source.tokenize(TEXTS)
    whole = gradient(network, Squares(network, texts), rows)
    torch.testing.assert_close(gradient(network, Squares(network, texts, room), rows), whole)
    assert network.encoder.recompute == (room == 10)
    with pytest.raises(plmforge.InputError, match="no memory"):
        gradient(network, Squares(network, texts, 10, recomputing_helps=False), rows)


@needs_gpu
@pytest.mark.parametrize("family", ["bert", "albert", "modernbert"])
@pytest.mark.parametrize("mode", ["recorded", "passes", "recomputed", "compiled"])
def test_gradients_on_a_gpu_match_the_cpu(tmp_path, monkeypatch, family, mode):
    monkeypatch.setattr(accelerated, "COMPILE_AFTER", 0 if mode == "compiled" else np.inf)
    torch.compiler.reset()
    save_reference(tmp_path, family, noise=0.05)
    source, exact = open_network(tmp_path)
    fast = Network.of(source.config.network, source.weights, torch.device("cuda"))
    fast.compute_in(torch.bfloat16)
    fast.encoder.recompute, texts = mode == "recomputed", source.tokenize(TEXTS)
    for seed in range(8):
        rows = np.random.default_rng(seed).permutation(len(TEXTS))[: 30 if seed % 3 else 4]
        wanted = gradient(exact, Squares(exact, texts), rows)
        found = gradient(fast, Squares(fast, texts), rows, 250 if mode == "passes" else 10**6)
        assert (found - wanted).norm() < 0.05 * wanted.norm()
    assert mode == "recomputed" or any(fast.encoder._accelerated._recorded._recordings.values())


@needs_gpu
def test_a_replay_draws_new_dropout_and_spares_a_waiting_pass(tmp_path):
    save_reference(tmp_path, "bert", noise=0.05)
    source, exact = open_network(tmp_path)
    fast = Network.of(source.config.network, source.weights, torch.device("cuda"))
    fast.compute_in(torch.bfloat16)
    first, second = (make_batch(source.tokenize(TEXTS), np.array([i]), 999) for i in (0, 3))
    for network in exact, fast, fast, fast:
        network.zero_grad()
        (network.pool(first) * network.pool(second))[:, :7].sum().backward()
    ours, wanted = (n.encoder.layers[0].mixer.value.weight.grad.cpu() for n in (fast, exact))
    assert (ours - wanted).norm() < 0.05 * wanted.norm()
    with torch.no_grad():
        *_, one, other = (fast.train().pool(first) for _ in range(4))
    assert not torch.equal(one, other)


@needs_gpu
@pytest.mark.parametrize("job", ["train", "pretrain"])
def test_a_step_never_waits_for_the_gpu(base, corpus, monkeypatch, job):
    step = Loop._step

    def watched(loop):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(loop)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Loop, "_step", watched)
    if job == "train":
        report = plmforge.train(make_rows(180), model=base, out="model", epochs=3).report
        assert report["metrics"]["accuracy"] > 0.9
    else:
        report = plmforge.pretrain(corpus, vocab=base, out="model", steps=60, set=SMALL).report
        assert report["metrics"]["loss"] < report["loss_before"]
    assert "cuda" in report["hardware"]

"""The packed network against naive computations."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from plmforge.nn import blocks, kernels
from plmforge.nn.layout import Layout, causal, everywhere
from plmforge.tasks.batches import make_batch, runs
from plmforge.text.tokenizer import SubwordTokenizer
from plmforge.text.windows import tokenize
from tests.helpers import (
    WINDOW,
    make_tokenizer,
    open_network,
    reference_inputs,
    save_reference,
    sentence,
)

RNG = random.Random(0)
TEXTS = [(sentence(RNG, words),) for words in (3, 40, 12, 150, 1)]


def gradients(network, value):
    network.zero_grad()
    (value * torch.linspace(-1, 1, value.numel()).view_as(value)).sum().backward()
    return torch.cat([weight.grad.float().flatten() for weight in network.parameters()])


@pytest.fixture
def opened(tmp_path):
    save_reference(tmp_path, "bert")
    return open_network(tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_packed_attention_equals_one_by_one(seed, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_WASTE", 4**seed)
    rng = np.random.default_rng(seed)
    pattern = [everywhere, causal][seed % 2]
    keys = Layout.of(rng.integers(1, 30, size=rng.integers(1, 9)), pattern=pattern, filler=seed % 3)
    chosen = np.flatnonzero((rng.random(keys.total) < 0.3) | (np.arange(keys.total) == 0))
    queries = keys.select(chosen) if seed % 4 > 1 else keys
    torch.manual_seed(seed)
    q, k, v = inputs = [
        torch.randn(side.total + side.filler, 3, 5, requires_grad=True)
        for side in (queries, keys, keys)
    ]
    expected = []
    for index in range(len(keys.lengths)):
        asking, asked = (np.flatnonzero(side.sequences == index) for side in (queries, keys))
        scores = torch.einsum("qhd,khd->hqk", q[asking], k[asked]) / 5**0.5
        if pattern is causal:
            later = keys.positions[asked] > queries.positions[asking, None]
            scores = scores.masked_fill(torch.tensor(later), -torch.inf)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[asked]).flatten(1))
    expected = torch.cat(expected)
    packed = blocks.attend(q, k, v, queries, keys, 0)[: queries.total]
    torch.testing.assert_close(packed, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, upstream) for x in (packed, expected))
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_long_blocks_are_right_in_each_precision(dtype, tolerance):
    layout = Layout.of(np.array([300, 298, 101, 9]))
    x = torch.randn(layout.total, 1, 8).to(dtype)
    parts = [part.float().transpose(0, 1) for part in x.split(layout.lengths.tolist())]
    expected = torch.cat([((p @ p.mT) / 8**0.5).softmax(-1) @ p for p in parts], 1)[0]
    mixed = blocks.attend(x, x, x, layout, layout, 0)
    torch.testing.assert_close(mixed.float(), expected, atol=tolerance, rtol=tolerance)


def test_a_text_does_not_see_its_neighbours(opened):
    checkpoint, network = opened
    together = network.pool(make_batch(checkpoint.tokenize(TEXTS), np.arange(5), 10_000))
    for text, vector in zip(TEXTS, together, strict=True):
        [alone] = network.pool(make_batch(checkpoint.tokenize([text]), np.arange(1), 10_000))
        torch.testing.assert_close(vector, alone, atol=1e-5, rtol=0)
    other = checkpoint.tokenize([("soup soup soup",), *TEXTS[1:]])
    assert torch.equal(network.pool(make_batch(other, np.arange(5), 10_000))[1:], together[1:])


def test_only_the_tokens_and_depths_asked_for_are_computed(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "fp32_needs_onednn", lambda: False)  # It would add filler rows.
    reference = save_reference(tmp_path, "bert")
    checkpoint, network = open_network(tmp_path)
    [pack] = make_batch(checkpoint.tokenize(TEXTS[2:3]), np.arange(1), 100).packs
    rows_seen = []
    for layer in network.encoder.layers:
        layer.feed_forward.register_forward_hook(lambda _, x, y: rows_seen.append(len(y)))
    tokens = np.array([0, 5, 6])
    states = network.encoder(pack.ids, pack.layout, tokens, depths=[2, 0, 1])
    expected = reference(**reference_inputs(tmp_path, TEXTS[2:3]), output_hidden_states=True)
    torch.testing.assert_close(states, [expected.hidden_states[d][0, tokens] for d in (2, 0, 1)])
    assert rows_seen[1:] == [3]


@pytest.mark.parametrize("pooling", ["mean", "first", "max"])
def test_windows_pool_as_documented_in_any_number_of_passes(tmp_path, pooling):
    reference = save_reference(tmp_path, "bert")
    checkpoint, network = open_network(tmp_path)
    windows = checkpoint.tokenize([TEXTS[3]])
    ids = torch.tensor(windows.ids).long().split(np.diff(windows.token_edges).tolist())
    states = [reference(window[None]).last_hidden_state[0] for window in ids]
    assert len(states) == 4
    expected = {
        "mean": torch.cat(states).mean(0),
        "max": torch.cat(states).amax(0),
        "first": sum(s[0] * len(s) for s in states) / sum(map(len, states)),
    }[pooling]
    network.config = network.config.but(pooling=pooling)
    one, many = (network.pool(make_batch(windows, np.arange(1), n)) for n in (1000, WINDOW))
    torch.testing.assert_close([one[0], many[0]], [expected, expected], atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(network, one), gradients(network, many), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_windows_lose_no_token_and_cutting_matches_tokenizers(seed):
    rng, backend = random.Random(seed), make_tokenizer()
    tokenizer = SubwordTokenizer(make_tokenizer())
    for _ in range(60):
        window = rng.randint(5, 30)
        text = tuple(sentence(rng, rng.choice([1, 4, 15, 70])) for _ in range(rng.randint(1, 2)))
        windows = tokenize(tokenizer, [text], window)
        assert np.diff(windows.token_edges).max() <= window
        for segment, side in enumerate(tokenizer.encode(text)):
            read = windows.ids[(windows.segments == segment) & (windows.ids > 4)].tolist()
            assert read in (side, side * int(windows.window_edges[1]))
        backend.enable_truncation(window)
        cut, expected = tokenize(tokenizer, [text], 999, max_length=window), backend.encode(*text)
        if len(text) == 1 or min(len(side.split()) for side in text) < window:
            assert cut.ids.tolist() == expected.ids
        assert len(cut.ids) == len(expected.ids)


@pytest.mark.parametrize("seed", range(5))
def test_runs_cover_everything_within_their_limit(seed):
    sizes = np.random.default_rng(seed).geometric(0.05, size=200)
    parts = runs(sizes, 60)
    assert np.concatenate([sizes[part] for part in parts]).tolist() == sizes.tolist()
    assert all(sizes[part].sum() <= 60 or len(sizes[part]) == 1 for part in parts)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_the_onednn_path_gives_the_same_results(opened, monkeypatch):
    checkpoint, network = opened
    batch = make_batch(checkpoint.tokenize(TEXTS), np.arange(5), 10_000)
    results = []
    for chosen in False, True:
        monkeypatch.setattr(kernels, "fp32_needs_onednn", lambda chosen=chosen: chosen)
        vectors = network.pool(batch)
        results.append([vectors, gradients(network, vectors)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_bf16_stays_close_to_fp32(opened):
    checkpoint, network = opened
    batch = make_batch(checkpoint.tokenize(TEXTS), np.arange(5), 10_000)
    exact = network.pool(batch)
    exact_gradients = gradients(network, exact)
    network.zero_grad()
    network.compute_in(torch.bfloat16)
    rough = network.pool(batch)
    torch.testing.assert_close(rough, exact, atol=0.1, rtol=0)
    assert functional.cosine_similarity(gradients(network, rough), exact_gradients, 0) > 0.995


def test_dropout_is_unbiased_and_fresh_each_time():
    torch.manual_seed(0)
    ones = torch.ones(200, 500)
    first, second = kernels.dropout(ones, 0.1), kernels.dropout(ones, 0.1, plus=ones) - 1
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert first.mean() == pytest.approx(1, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.002)
    per_unit = (
        torch.stack([kernels.dropout(ones[0], 0.1) == 0 for _ in range(2000)]).float().mean(0)
    )
    assert (per_unit - 0.1).abs().max() < 0.03


def test_recomputed_passes_draw_the_same_dropout(opened, monkeypatch):
    checkpoint, network = opened
    batch = make_batch(checkpoint.tokenize([TEXTS[3]]), np.arange(1), WINDOW)
    torch.manual_seed(0)
    recomputed = gradients(network, network.train().pool(batch))
    monkeypatch.setattr("plmforge.nn.network.checkpoint", lambda run, *inputs, **_: run(*inputs))
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(network, network.pool(batch)), recomputed)

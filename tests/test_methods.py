"""What defines each way to compress, against a worked value or a naive reference."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

from plmforge.checkpoints.model import TaskConfig
from plmforge.compression import int8, pruning, search, shapes, techniques
from plmforge.compression.budget import Drop, rows_needed
from plmforge.compression.pool import Augmenter
from plmforge.compression.settings import Shape
from plmforge.compression.subject import Classes
from plmforge.inference.model import Model
from plmforge.nn.layout import Trace
from plmforge.nn.network import Network
from plmforge.objectives.matching import Matcher, Matching
from plmforge.objectives.mixed_vocabulary import MixedVocabulary
from plmforge.tasks.batches import make_batch
from plmforge.tasks.classification import Classification
from plmforge.text.vocabularies.kinds import VocabularySettings, train_vocabulary
from plmforge.text.vocabularies.restriction import restrict_vocabulary
from tests.helpers import make_documents
from tests.test_inference import CPU, random_bundle, random_texts

TASK = Classification(TaskConfig(labels=("a", "b")))


def opened(checkpoint):
    return Network.of(checkpoint.config.network, checkpoint.weights, CPU)


def batch_of(checkpoint, count=6, seed=0):
    texts = checkpoint.tokenize(random_texts(count, seed, longest=25))
    return make_batch(texts, np.arange(count), 10**6)


def trace_of(network, pack):
    network.encoder(pack.ids, pack.layout.traced(trace := Trace()))
    return trace


def spans(layout):
    return [slice(*edges) for edges in pairwise([*layout.starts, layout.total])]


def products(left, right, span):
    return torch.einsum("qhd,khd->hqk", left[span], right[span]) / left.shape[2] ** 0.5


@torch.no_grad()
def test_matching_losses_follow_the_papers():
    teacher = random_bundle("bert").checkpoint()
    student, [pack] = shapes.shaped(teacher, Shape(layers=2, width=16)), batch_of(teacher).packs
    student.weights = {name: w + 0.2 * torch.randn_like(w) for name, w in student.weights.items()}
    ours, theirs = (trace_of(opened(model), pack) for model in (student, teacher))
    matcher = Matcher(student.config.network.encoder, teacher.config.network.encoder)
    found = matcher(
        Matching(**dict.fromkeys(Matching.model_fields, 1)), ours, theirs, pack.layout.lengths
    )
    pairs, firsts = [(0, 0), (1, 2), (2, 3)], pack.layout.starts
    states = [(matcher.widen(ours.states[a]), theirs.states[b]) for a, b in pairs]
    expected = {
        "cosine": (1 - torch.cosine_similarity(*states[2])).sum(),
        "first_tokens": (2 - 2 * torch.cosine_similarity(*states[1])[firsts]).sum(),
        "states": sum(functional.mse_loss(*pair) for pair in states) / 3 * pack.layout.total,
        "attention": 0,
        "relations": 0,
    }
    for span in spans(pack.layout):
        for a, b in pairs[1:]:
            scores = (
                products(*ours.attention[a - 1][:2], span),
                products(*theirs.attention[b - 1][:2], span),
            )
            expected["attention"] += functional.mse_loss(*scores) * (span.stop - span.start) / 2
        for i, j in (0, 1), (2, 2):
            p, q = (
                products(t.attention[-1][i], t.attention[-1][j], span).softmax(2)
                for t in (theirs, ours)
            )
            expected["relations"] += (p * (p / q).log()).sum() / 4
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_imitation_is_scaled_by_the_temperature():
    ours, theirs = torch.zeros(1, 2), torch.tensor([[2 * np.log(3), 0.0]]).float()
    expected = 4 * (0.75 * np.log(1.5) + 0.25 * np.log(0.5))
    assert float(Classes(TASK, None, "accuracy").imitation_loss(ours, theirs, 2)) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(("takes", "sources"), [("first", [0, 1]), ("spread", [0, 2])])
def test_which_layers_a_student_takes(takes, sources):
    teacher = random_bundle("modernbert").checkpoint()
    student = shapes.shaped(teacher, Shape(depth=0.5, takes=takes))
    name = "encoder.layers.{}.mixer.key.weight".format
    for ours, theirs in enumerate(sources):
        assert torch.equal(student.weights[name(ours)], teacher.weights[name(theirs)])


def test_low_rank_leaves_only_the_smallest_singular_values():
    teacher, name = random_bundle("bert").checkpoint(), "encoder.layers.1.feed_forward.up"
    weights, whole = (
        shapes.shaped(teacher, Shape(rank=0.25)).weights,
        teacher.weights[f"{name}.weight"],
    )
    error = weights[f"{name}.second.weight"] @ weights[f"{name}.first.weight"] - whole
    assert float(error.norm()) == pytest.approx(
        np.linalg.norm(np.linalg.svdvals(whole.numpy())[8:]), rel=1e-4
    )


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_pruning_removes_idle_units_and_changes_nothing(family):
    model = random_bundle(family).checkpoint()
    depth = len(model.config.network.encoder.layers)
    for index in range(depth):
        model.weights[f"encoder.layers.{index}.mixer.output.weight"][:, 8:16] = 0
        model.weights[f"encoder.layers.{index}.feed_forward.down.weight"][:, 3:27] = 0
    usage = pruning.measure_usage(opened(model), [batch_of(model)], depth)
    neuron = 32 * (3 if family == "modernbert" else 2)
    small = pruning.pruned(
        model, usage, depth * (3 * 4 * 32 * 8 * pruning.HEAD_SURCHARGE + 16 * neuron) + 1
    )
    assert {
        (each.mixer.heads, each.feed_forward.width) for each in small.config.network.encoder.layers
    } == {(3, 16)}
    torch.testing.assert_close(
        *(opened(m)(batch_of(model, seed=1)) for m in (small, model)), atol=1e-4, rtol=0
    )


def test_block_pruning_never_empties_a_matrix():
    model, name = random_bundle("bert").checkpoint(), "encoder.layers.0.mixer.value.weight"
    model.weights[name] *= 0.01
    assert (pruning.sparsified(model, model, 0.5, 8).weights[name] == 0).float().mean() == 0.5


def test_kept_neurons_make_up_for_their_twins():
    model, stem = random_bundle("bert").checkpoint(), "encoder.layers.0.feed_forward"
    for leaf in "weight", "bias":
        model.weights[f"{stem}.up.{leaf}"][20:] = model.weights[f"{stem}.up.{leaf}"][:20]
    usage = pruning.measure_usage(opened(model), [batch_of(model, 60)], 1)[f"{stem}.down"]
    weights, whole = dict(model.weights), model.weights[f"{stem}.down.weight"]
    pruning._keep(weights, f"{stem}.down", ("up",), replace(usage, worth=-torch.arange(40.0)), 20)
    gap = weights[f"{stem}.down.weight"] - whole[:, :20] - whole[:, 20:]
    assert gap.norm() < 0.5 * whole[:, 20:].norm()


@torch.no_grad()
def test_the_tokens_that_receive_most_attention_survive():
    model = random_bundle("bert", "survivors").checkpoint()
    network = opened(model)
    together = network.pool(batch_of(model))
    for row, text in enumerate(random_texts(6, longest=25)):
        [pack] = make_batch(model.tokenize([text]), np.arange(1), 100).packs
        x, layout = network.encoder.embedding(pack.ids, pack.layout), pack.layout
        for layer, share in zip(network.encoder.layers, (0.7, 0.5, 1), strict=True):
            query, key = (
                part(x).view(len(x), 4, 8) for part in (layer.mixer.query, layer.mixer.key)
            )
            received = products(query, key, slice(None)).softmax(2).sum((0, 1))
            count = int(np.ceil(np.float32(len(x)) * np.float32(share)))
            kept = np.r_[0, np.sort(received[1:].topk(count - 1).indices.numpy() + 1)]
            x, layout = layer(x, layout, None)[0][kept], layout.select(kept)
        torch.testing.assert_close(together[row], x.mean(0), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_text_leaves_at_its_first_sure_exit():
    model = random_bundle("bert", "exits").checkpoint()
    network, [pack] = opened(model), batch_of(model, 40).packs
    found, states = (
        network.pool_windows(pack.ids, pack.layout, "mean", may_leave=True),
        trace_of(network, pack).states,
    )
    depths = []
    for row, span in enumerate(spans(pack.layout)):
        vectors = [
            *(network.exits[d](states[int(d)][span].mean(0, keepdim=True)) for d in "12"),
            states[3][span].mean(0, keepdim=True),
        ]
        depths.append(
            next(
                d
                for d, v in enumerate(vectors)
                if d == 2 or network.head(v).softmax(1).max() >= 0.7
            )
        )
        torch.testing.assert_close(found[row], vectors[depths[-1]][0], atol=1e-4, rtol=0)
    assert len(set(depths)) > 1


def test_replacing_moves_from_the_teacher_to_the_student():
    teacher = random_bundle("bert").checkpoint()
    teacher.config = teacher.config.but(
        network=teacher.config.network.but(encoder=teacher.config.network.encoder.with_dropout(0))
    )
    student, batch = shapes.shaped(teacher, Shape(layers=1)), batch_of(teacher)
    theirs, ours, mixed = opened(teacher)(batch), opened(student)(batch), opened(student)
    replacing = techniques.Replacing(mixed, opened(teacher))
    for done, rate in (0, 0.3), (0.3, 0.65), (0.6, 1):
        replacing.adjust(done)
        results = [mixed.train()(batch) for _ in range(100)]
        own = sum(torch.allclose(result, ours) for result in results)
        assert own + sum(torch.allclose(result, theirs) for result in results) == 100
        assert own == pytest.approx(100 * rate, abs=15)


def test_the_cost_term_alone_finds_the_cheapest_network():
    model = random_bundle("bert").checkpoint()
    network, [pack] = opened(model), batch_of(model).packs
    searching = search.Search(network)
    optimizer = torch.optim.Adam([choice.preferences for choice in searching.choices], 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        searching.loss_sum(network, techniques.Passed(pack, None, None)).backward()
        optimizer.step()
    [layer] = searching.finish(network).encoder.layers
    assert layer.mixer.kind in ("mean", "max")


def test_the_task_reaches_the_searchs_preferences():
    model = random_bundle("bert").checkpoint()
    searching = search.Search(network := opened(model))
    network.train()(batch_of(model)).square().sum().backward()
    assert searching.choices[0].preferences.grad.abs().min() > 0


def test_squeezing_learns_maps_and_leaves_their_product():
    teacher, name = random_bundle("bert").checkpoint(), "encoder.layers.2.feed_forward.up"
    network, batch = opened(shapes.shaped(teacher, Shape(width=16))), batch_of(teacher)
    techniques.squeeze(network, opened(teacher).requires_grad_(False))
    squeezed, before = network.get_submodule(name), network(batch)
    before.square().sum().backward()
    assert squeezed.left.grad.any()
    assert squeezed.matrix.weight.grad is None
    techniques.Technique().finish(network)
    expected = squeezed.left @ teacher.weights[f"{name}.weight"] @ squeezed.right
    torch.testing.assert_close(network.get_parameter(f"{name}.weight"), expected)
    torch.testing.assert_close(network(batch), before, atol=1e-4, rtol=0)


def test_training_for_int8_rounds_as_the_runtime_does():
    bundle = random_bundle("bert")
    texts, rows = bundle.described.tokenize(random_texts(30, longest=25)), np.arange(30)
    rounded, network = int8.quantised(bundle, texts, rows, CPU), opened(bundle.checkpoint())
    found = int8.calibrate(network, int8.calibration_texts(bundle.described, texts, rows))
    techniques.replace_matrices(network, lambda name, m: techniques.Rounded(m, found[name][0]))
    name, x = "encoder.layers.1.feed_forward.up", torch.randn(5, 32)
    stored = {k.removeprefix(f"{name}."): torch.tensor(v).float() for k, v in rounded.int8.items()}
    steps = (x * stored.get("smoothing", 1) / stored["input_step"]).round()
    steps = (steps + stored["input_zero"]).clamp(0, 255) - stored["input_zero"]
    matrix = network.get_submodule(name)
    expected = steps @ stored["int8"] * stored["input_step"] * stored["step"] + matrix.matrix.bias
    torch.testing.assert_close(matrix(x), expected, atol=1e-4, rtol=0)
    matrix(x).sum().backward()
    assert matrix.matrix.weight.grad.any()
    assert Model(rounded, "cpu").outputs(texts, rows)[1].shape == (30, 3)


def test_a_teacher_reads_each_word_in_either_vocabulary():
    teacher = random_bundle("bert").checkpoint()
    student = shapes.with_vocabulary(shapes.shaped(teacher, Shape(width=16)), np.arange(1), 1)
    network, large = opened(student), teacher.tokenizer
    mixing = MixedVocabulary(
        network, opened(teacher).requires_grad_(False), student.tokenizer, large
    )
    [pack] = make_batch(student.tokenize([("soup goal",)]), np.arange(1), 100).packs
    readings = set()
    for _ in range(60):
        ids, layout, _ = mixing.mixed(pack.ids, pack.layout, pack.ids < 0)
        names = (
            large.name(i) or student.tokenizer.name(i - large.size) for i in ids[1:-1].tolist()
        )
        readings.add(" ".join(names))
    soups, goals = ("soup", "s ##o ##u ##p"), ("goal", "g ##o ##a ##l")
    assert readings == {f"{soup} {goal}" for soup in soups for goal in goals}
    ids, layout, _ = mixing.mixed(pack.ids, pack.layout, pack.ids >= 0)
    mixing.teacher.encoder(ids, layout)[0][:, 0].sum().backward()
    assert network.encoder.embedding.tokens.weight.grad[pack.ids].any(1).all()
    assert len(mixing.maps) == 4  # Two sizes on each side, for all the layers.


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "byte-bpe", "unigram", "sentencepiece"])
def test_a_smaller_vocabulary_keeps_the_used_words_and_reads_the_rest(kind):
    lines = [line for document in make_documents(60) for line in document]
    whole = train_vocabulary(lines, VocabularySettings(kind=kind), 400)
    [used] = whole.encode(["soup an bread"])
    small, old = restrict_vocabulary(whole, np.array(used), 24)
    assert small.size < whole.size
    assert old[small.encode(["soup an bread"])[0]].tolist() == used
    tiny, old = restrict_vocabulary(whole, np.array(used), 1)
    for line in lines[:20]:
        assert tiny.decode(tiny.encode([line])[0]) == whole.decode(whole.encode([line])[0])
    assert [old[list(p.ids)].tolist() for p in tiny.template(2) if p.ids] == [
        list(p.ids) for p in whole.template(2) if p.ids
    ]


def test_augmentation_changes_some_words_and_no_special_tokens():
    bundle = random_bundle("bert")
    texts = bundle.described.tokenize(random_texts(400))
    copy = Augmenter(bundle, texts, 0)(texts)
    special = [np.isin(each.ids, (2, 3)) for each in (texts, copy)]
    np.testing.assert_array_equal(texts.ids[special[0]], copy.ids[special[1]])
    np.testing.assert_array_equal(texts.window_edges, copy.window_edges)
    assert (copy.ids[copy.token_edges[:-1]] == 2).all()
    assert (~special[1]).sum() / (~special[0]).sum() == pytest.approx(0.9, abs=0.01)


def drop_of(lost, gained, rows):
    theirs, ours = np.zeros((2, rows), int)
    ours[:lost], theirs[lost : lost + gained] = 1, 1
    subject = Classes(TASK, np.zeros(rows, int), "accuracy")
    return Drop.between(subject, np.eye(2)[ours], np.eye(2)[theirs], np.arange(rows))


@pytest.mark.parametrize("lost", [0, 1, 2, 5, 20])
def test_the_bound_agrees_with_the_exact_binomial_one(lost):
    exact = 100 * stats.beta.ppf(0.8, lost + 1, 1000 - lost)
    assert drop_of(lost, 0, 1000).bound == pytest.approx(exact, rel=0.03)


def test_the_error_is_the_paired_one():
    differences = np.r_[np.ones(130), -np.ones(70), np.zeros(800)]
    drop = drop_of(130, 70, 1000)
    assert (drop.seen, drop.error) == pytest.approx((6, 100 * stats.sem(differences)), rel=1e-2)


def test_a_model_just_over_the_budget_passes_a_fifth_of_the_time_at_most():
    counts = np.random.default_rng(0).multinomial(600, [0.015, 0.005, 0.98], 300)
    bounds = {pair: drop_of(*pair, 600).bound for pair in {(a, b) for a, b, _ in counts.tolist()}}
    assert np.mean([bounds[a, b] <= 1 for a, b, _ in counts.tolist()]) <= 0.2


@pytest.mark.parametrize("max_drop", [0.5, 1, 2])
def test_the_rows_asked_for_are_enough(max_drop):
    check = rows_needed(max_drop) - rows_needed(max_drop) // 3
    assert drop_of(0, 0, check).bound <= max_drop < drop_of(0, 0, check - 3).bound

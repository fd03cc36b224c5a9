"""Each objective's statistics, and its loss against a reference that reads one text at a time."""

import copy
from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch
from torch.nn import functional

import plmforge
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.checkpoints.vocabulary import read_vocabulary
from plmforge.jobs.pretraining_run import PretrainingRun, Texts
from plmforge.jobs.starting_model import continued_model, new_model
from plmforge.nn import heads, kernels
from plmforge.nn.layout import Layout
from plmforge.objectives import corruption
from plmforge.objectives.config import Inherited, Masked
from plmforge.objectives.parts import sample_words
from plmforge.objectives.sequences import OUTCOMES, Sequences
from plmforge.objectives.step import Step
from plmforge.recipes.encoders import resolve
from plmforge.support.hardware import set_up
from plmforge.support.overrides import flattened
from plmforge.text.corpus.sources import find_corpora
from plmforge.training.strategy import Accumulate
from tests.helpers import BRIEF, SMALL, make_documents, save_reference, write_corpus

MASK, ORDINARY = 4, np.arange(5, 5000)


def long_sequences(count=200, length=500):
    """Distinct tokens, in words of about two."""
    layout = Layout.of(np.full(count, length))
    plain = (layout.positions > 0) & (layout.positions < length - 1)
    starts = np.random.default_rng(0).random(layout.total) < 0.5
    keys = np.arange(count, dtype=np.uint64)
    return Sequences(10_000 + np.arange(layout.total), layout, plain, starts, keys, keys)


def set_run(corpus, vocabulary, recipe, teacher=None, model=None, **changes):
    given = flattened((BRIEF if model else SMALL) | {"steps": 1000, **changes})
    settings = resolve(recipe, given)
    if model:
        start, settings = continued_model(settings, read_checkpoint(model), given)
    else:
        start, settings = new_model(settings, *read_vocabulary(vocabulary))
    guide, hardware = teacher and read_checkpoint(teacher), set_up("cpu", "fp32")
    run = PretrainingRun(
        start, guide, Texts(find_corpora(corpus)), settings, given.keys(), hardware
    )
    for weight in () if model else run.trainee.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return run


def each_sequence(step):
    layout = step.sequences.layout
    return [slice(start, start + n) for start, n in zip(layout.starts, layout.lengths, strict=True)]


def states_alone(network, step, where, shown=None):
    last = network.config.encoder.embedding.features.get("segment", 1) - 1
    segments = step.sequences.layout.features["segment"][where].clip(max=last)
    layout = Layout.of(np.array([len(segments)]), features={"segment": segments})
    return network.encoder((step.shown if shown is None else shown)[where], layout)[0]


def logits_of(network, features):
    return features @ network.encoder.embedding.tokens.weight.T + network.words.bias


def word_logits(network, states):
    head = network.words
    return logits_of(network, head.norm(head.activation(head.dense(states))))


def cross_entropy(logits, targets):
    return functional.cross_entropy(logits, torch.tensor(targets), reduction="none")


def naive_terms(run, step):
    """Each term's losses, from full logits and with a loop over tokens."""
    trainee, terms = run.trainee, {name: [] for name in step.parts}
    network, shown = trainee.network, step.shown.copy()
    for number, where in enumerate(each_sequence(step)):
        ids, masked = step.sequences.ids[where], step.masked[where]
        if trainee.generator:
            logits = word_logits(trainee.generator, states_alone(trainee.generator, step, where))
            terms["masked"].append(cross_entropy(logits, ids)[masked])
            draws, chances = step.sequences.noise("sample")[where], logits.detach().softmax(1)
            for at in np.flatnonzero(masked):
                shown[where][at] = np.searchsorted(chances[at].cumsum(0).numpy(), draws[at])
        states = states_alone(network, step, where, shown)
        if network.config.words:
            losses = cross_entropy(word_logits(network, states), ids)
            for name in terms.keys() & {"masked", "shuffled"}:
                terms[name].append(losses[step.parts[name].scored[where]])
        if "replaced" in terms:
            changed = torch.tensor(shown[where] != ids)
            chances = network.heads["replaced"](states)[:, 0].sigmoid()
            terms["replaced"].append(-torch.where(changed, chances, 1 - chances).log()[1:-1])
        for name in terms.keys() & OUTCOMES.keys():
            label = step.sequences.relations[number : number + 1]
            terms[name].append(cross_entropy(network.heads[name](states[:1]), label))
        for at in np.flatnonzero(masked) if "boundary" in terms else ():
            left = max(i for i in range(at) if not masked[i])
            right = min(i for i in range(at, len(ids)) if not masked[i])
            features = trainee.boundary(states[[left]], states[[right]], np.array([at - left - 1]))
            terms["boundary"].append(cross_entropy(logits_of(network, features), ids[[at]]))
        if "teacher" in terms:
            teacher = step.setting.teacher
            theirs = (word_logits(teacher, states_alone(teacher, step, where)) / 2).softmax(1)
            ours = (word_logits(network, states) / 2).softmax(1)
            terms["teacher"].append(4 * (theirs * (theirs / ours).log()).sum(1)[masked])
    return {name: torch.cat(losses).mean() for name, losses in terms.items()}


@pytest.mark.parametrize(
    ("recipe", "weights"),
    [
        ("fast", {"masked": 1}),
        ("bert", {"masked": 1, "next_sentence": 1}),
        ("albert", {"masked": 1, "sentence_order": 1}),
        ("spanbert", {"masked": 1, "boundary": 1}),
        ("structbert", {"masked": 1, "shuffled": 1, "sentence_place": 1}),
        ("electra", {"masked": 1, "replaced": 50}),
        ("token-substitution", {"replaced": 1}),
        ("swapped-words", {"masked": 1}),
        ("knowledge-inheritance", {"masked": 0.25, "teacher": 0.75}),
    ],
)
@pytest.mark.parametrize("pass_tokens", [10_000, 70])
def test_losses_and_gradients(corpus, base, encoder, monkeypatch, recipe, weights, pass_tokens):
    monkeypatch.setattr(heads, "rows_at_once", lambda table: 7)
    changes = {"objective.shuffled.rate": 0.5} if recipe == "structbert" else {}
    run = set_run(corpus, base, recipe, encoder if "teacher" in weights else None, **changes)
    step, rows = run.stream.lesson(3, done=0.1)
    found = Accumulate(run.trainee, pass_tokens)(step, rows)
    grads = copy.deepcopy({name: w.grad for name, w in run.trainee.named_parameters()})
    run.trainee.zero_grad()
    expected = naive_terms(run, step)
    expected["loss"] = sum(expected[name] * weight for name, weight in weights.items())
    expected["loss"].backward()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    wanted = {name: weight.grad for name, weight in run.trainee.named_parameters()}
    torch.testing.assert_close(grads, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "recipe", "label"),
    [
        ("bert", "bert", "next_sentence_label"),
        ("albert", "albert", "sentence_order_label"),
        ("electra", "token-substitution", None),
    ],
)
def test_published_heads_give_the_loss_of_transformers(corpus, tmp_path, family, recipe, label):
    reference = save_reference(tmp_path / "m", family, "AutoModelForPreTraining")
    run = set_run(corpus, None, recipe, model="m")
    step, rows = run.stream.lesson(0, 0)
    sequences = step.sequences

    def padded(values, fill=0):
        parts = [torch.tensor(values[where]) for where in each_sequence(step)]
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=fill)

    inputs = {"input_ids": padded(step.shown), "attention_mask": padded(np.ones_like(step.shown))}
    inputs["token_type_ids"] = padded(sequences.layout.features["segment"])
    if label:
        labels = padded(np.where(step.masked, sequences.ids, -100), -100)
        expected = reference(
            **inputs, labels=labels, **{label: torch.tensor(sequences.relations)}
        ).loss
    else:
        logits = reference(**inputs).logits[padded(sequences.plain)]
        changed = torch.tensor(step.shown != sequences.ids)[sequences.plain].float()
        expected = functional.binary_cross_entropy_with_logits(logits, changed)
    torch.testing.assert_close(Accumulate(run.trainee, 100)(step, rows)["loss"], expected)


@pytest.mark.parametrize("unit", ["token", "word"])
@pytest.mark.parametrize("spans", ["single", "ngram", "geometric"])
def test_the_rate_and_the_fates(unit, spans):
    sequences = long_sequences(600)
    chosen, shown = corruption.mask(sequences, Masked(unit=unit, spans=spans), 0.15, MASK, ORDINARY)
    assert not chosen[~sequences.plain].any()
    assert (shown == sequences.ids)[~chosen].all()
    assert chosen[sequences.plain].mean() == pytest.approx(0.15, abs=0.005)
    fates = [shown == MASK, np.isin(shown, ORDINARY), shown == sequences.ids]
    assert [fate[chosen].mean() for fate in fates] == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    if unit == "word":
        inside = ~sequences.word_starts & sequences.plain & np.roll(sequences.plain, 1)
        assert (chosen == np.roll(chosen, 1))[inside].all()


@pytest.mark.parametrize(
    ("config", "chances"),
    [
        (Masked(spans="ngram"), np.array([6, 3, 2]) / 11),
        (Masked(spans="geometric", longest=10), 0.2 * 0.8 ** np.arange(10) / (1 - 0.8**10)),
    ],
)
def test_span_lengths(config, chances):
    sequences = long_sequences()
    chosen, _ = corruption.mask(sequences, config, 0.01, MASK, ORDINARY)
    starts = corruption.span_starts(sequences, config)
    lengths = np.diff(starts, append=len(chosen))[sequences.plain[starts]]
    np.testing.assert_allclose(np.bincount(lengths)[1:] / len(lengths), chances, atol=0.01)
    runs = [len(list(run)) for hidden, run in groupby(chosen) if hidden]
    assert np.mean(runs) == pytest.approx(chances @ np.arange(1, len(chances) + 1), rel=0.1)


def test_even_one_token_is_predicted():
    sequences = long_sequences(50, 3)
    assert (corruption.mask(sequences, Masked(), 0.15, MASK, ORDINARY)[0] == sequences.plain).all()


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "byte-bpe", "unigram", "sentencepiece"])
def test_whole_words_with_any_vocabulary(corpus, kind):
    plmforge.vocab(corpus, kind=kind, size=290 if kind[:2] in ("by", "se") else 56, out="v")
    run = set_run(corpus, "v", "roberta", **{"objective.masked.unit": "word", "length": 128})
    step, _ = run.stream.lesson(0, 0)
    words = {
        word.strip(".") for document in make_documents(400) for s in document for word in s.split()
    }
    pairs = groupby(
        zip(step.masked, step.sequences.ids.tolist(), strict=True), lambda pair: pair[0]
    )
    runs = [[token for _, token in run] for hidden, run in pairs if hidden]
    hidden = [
        word for ids in runs for word in run.start.tokenizer.decode(ids).replace(".", " ").split()
    ]
    assert sum(map(len, runs)) > len(hidden)
    assert set(hidden) <= words


def test_shuffled_trigrams():
    sequences = long_sequences()
    masked, shown = corruption.mask(sequences, Masked(), 0.15, MASK, ORDINARY)
    moved, shuffled = corruption.shuffle_trigrams(sequences, shown, masked, 0.05)
    assert not (moved & (masked | ~sequences.plain)).any()
    assert (shuffled == shown)[~moved].all()
    assert moved.mean() == pytest.approx(0.05 * 0.85**3, rel=0.1)
    before, after = shown[moved].reshape(-1, 3), shuffled[moved].reshape(-1, 3)
    assert (np.sort(after) == before).all()
    assert (after != before).any(1).all()


@pytest.mark.parametrize("recipe", ["bert", "albert", "structbert"])
def test_sentence_labels_are_true_and_balanced(tmp_path, base, recipe):
    documents = [[f"{d} soup {s} goal." for s in range(8)] for d in range(100, 400)]
    run = set_run(write_corpus(tmp_path / "a.txt", documents), base, recipe, batch_tokens=20_000)
    step, _ = run.stream.lesson(0, 0)
    outcomes, seen = OUTCOMES[run.recipe.objective.sentences.relation], Counter()
    for where, label in zip(each_sequence(step), step.sequences.relations, strict=True):
        text = run.start.tokenizer.decode(step.sequences.ids[where].tolist()).replace(" ##", "")
        first, second = (
            [sentence.split()[::2] for sentence in half.split(".")[:-1]]
            for half in text.removeprefix("[CLS]").split("[SEP]")[:2]
        )
        if first[0][0] != second[0][0]:
            outcome = "random"
        else:
            outcome = "next" if int(first[-1][1]) + 1 == int(second[0][1]) else "previous"
            assert outcome == "next" or int(second[-1][1]) + 1 == int(first[0][1])
        assert outcomes[label] == outcome
        assert where.stop - where.start <= 32
        seen[outcome] += 1
    assert min(seen[name] for name in outcomes) > 0.85 * seen.total() / len(outcomes)


@pytest.mark.parametrize(("copies", "distinct"), [(1, 1), (2, 2), (None, 5)])
def test_static_and_dynamic_masks(corpus, base, copies, distinct):
    stream = set_run(corpus, base, "roberta", **{"objective.masked.copies": copies}).stream
    picks = [
        pick for step in range(7 * round(stream.steps_per_epoch)) for pick in stream.picks(step)
    ]
    count = len(stream.sources[0].train)
    assert sorted(pick.index for pick in picks[:count]) == list(range(count))
    again = [pick for pick in picks if pick.index == 0][:5]
    step = Step(stream.setting, stream.assemble(again), 0)
    assert len({step.shown[where].tobytes() for where in each_sequence(step)}) == distinct


def test_corpora_mix_by_weight(corpus, base, tmp_path):
    write_corpus(tmp_path / "b.txt", [[f"Paris {index}."] for index in range(500)])
    stream = set_run([f"{corpus}:1", "b.txt:3"], base, "roberta").stream
    tokens = Counter()
    for pick in (pick for step in range(100) for pick in stream.picks(step)):
        start, end, _ = pick.spans.table[pick.index]
        tokens[pick.spans.shard.name] += end - start
    assert tokens["b.txt"] / tokens.total() == pytest.approx(0.75, abs=0.01)


def test_token_substitution_shows_no_mask(corpus, base):
    step, _ = set_run(corpus, base, "token-substitution", batch_tokens=9000).stream.lesson(0, 0)
    assert step.shown[step.sequences.plain].min() > MASK
    changed = (step.shown != step.sequences.ids)[step.sequences.plain]
    assert changed.mean() == pytest.approx(0.15, abs=0.015)


def test_the_generator_shares_embeddings_and_samples_its_distribution(corpus, base):
    trainee = set_run(corpus, base, "electra").trainee
    ours, theirs = trainee.network.encoder.embedding, trainee.generator.encoder.embedding
    assert (ours.tokens, ours.positions) == (theirs.tokens, theirs.positions)
    states = torch.randn(1, 8).expand(20_000, -1)
    words = sample_words(trainee.generator.words, states, np.random.default_rng(0).random(20_000))
    chances = trainee.generator.words(states[:1]).softmax(1)[0].detach()
    np.testing.assert_allclose(
        np.bincount(words, minlength=len(chances)) / 20_000, chances, atol=0.003
    )


def test_the_teacher_fades_out(corpus, base, encoder):
    shares = [Inherited(start=0.2, until=0.5).own_share(done) for done in (0, 0.25, 0.5, 1)]
    assert shares == pytest.approx([0.2, 0.6, 1, 1])
    stream = set_run(corpus, base, "knowledge-inheritance", encoder).stream
    assert stream.lesson(0, 0.5)[0].parts.keys() == {"masked"}


@pytest.mark.parametrize("recipe", ["fast", "modernbert", "bert"])
def test_packed_documents_never_see_each_other(corpus, base, recipe):
    run = set_run(corpus, base, recipe)
    sequences = run.stream.lesson(0, 0)[0].sequences
    changed = replace(sequences, ids=np.where(sequences.layout.sequences == 0, 9, sequences.ids))
    before, after = (run.trainee.network.encoder(s.ids, s.layout)[0] for s in (sequences, changed))
    first = sequences.layout.lengths[0]
    assert torch.equal(before[first:], after[first:])
    assert not torch.equal(before[:first], after[:first])


@pytest.mark.parametrize("recipe", ["fast", "spanbert", "electra"])
@pytest.mark.parametrize("path", ["onednn", "bf16"])
def test_other_kernels_give_the_same_step(corpus, base, monkeypatch, recipe, path):
    results = []
    for changed in False, True:
        monkeypatch.setattr(
            kernels, "fp32_needs_onednn", lambda on=changed: on and path == "onednn"
        )
        run = set_run(corpus, base, recipe)
        for network in filter(None, (run.trainee.network, run.trainee.generator)):
            network.compute_in(torch.bfloat16 if changed and path == "bf16" else torch.float32)
        loss = Accumulate(run.trainee, 150)(*run.stream.lesson(0, 0))["loss"]
        results.append(
            (loss.item(), torch.cat([w.grad.flatten() for w in run.trainee.parameters()]))
        )
    (loss, grads), (other_loss, other_grads) = results
    tolerance = 1e-4 if path == "onednn" else 0.05
    assert other_loss == pytest.approx(loss, rel=tolerance / 5)
    assert (other_grads - grads).norm() < tolerance * grads.norm()

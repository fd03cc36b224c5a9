"""The generating families against transformers: scores, chosen tokens, and the way back."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import plmforge
from plmforge.checkpoints.generators.families import GENERATORS as TABLES
from plmforge.checkpoints.translate import to_theirs
from plmforge.inference.generation.cache import Cache
from plmforge.inference.generation.on_torch import TorchEngine
from plmforge.inference.generation.writer import Writer
from plmforge.objectives.writing import Pair, Writing, target_states
from tests.generators import (
    GENERATORS,
    PROMPTS,
    open_reference,
    reference_logits,
    reference_tokens,
    save_generator,
    topics,
)
from tests.helpers import open_network

HUB_PROMPTS = [
    "translate English to German: The house is wonderful.",
    "Hello",
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the "
    "tallest structure in Paris. Its base is square, measuring 125 metres on each side. It was",
]


def on_torch(model):
    return Writer(model.writer.prompter, TorchEngine(model.on_torch.network))


def assert_generates_alike(writer, reference, prompts, **options):
    sources = writer.prompter.sources(prompts)
    expected = [reference_tokens(reference, source, **options) for source in sources]
    assert [each.tokens for each in writer.asked(options).generate(prompts)] == expected
    assert [writer.asked(options).generate([p])[0].tokens for p in prompts] == expected


def assert_logits_alike(writer, reference, prompts, target):
    sources = sorted(writer.prompter.sources(prompts), key=len, reverse=True)
    cache = Cache(writer.engine, writer.prompter.model.config.network)
    openings = cache.admit(sources, len(sources), len(target))
    steps = [np.concatenate([*cache.open(openings, [1] * len(sources))])]
    steps += [cache.feed([[token]] * len(sources), [1] * len(sources)) for token in target[:-1]]
    for source, ours in zip(sources, np.stack(steps, 1), strict=True):
        expected = reference_logits(reference, source, target).numpy()
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max(), rtol=0)


def test_every_family_is_covered():
    assert {name.partition(":")[0] for name in GENERATORS} == TABLES.keys()


@pytest.mark.parametrize("name", GENERATORS)
def test_a_family_matches_and_exports(tmp_path, name):
    reference = save_generator(tmp_path / "source", name)
    model, target = plmforge.load(tmp_path / "source", device="cpu"), list(range(5, 30))
    for writer in model.writer, on_torch(model):
        assert_logits_alike(writer, reference, PROMPTS, target)
        assert_generates_alike(writer, reference, PROMPTS, max_new_tokens=10)

    sources, network = model.writer.prompter.sources(PROMPTS), open_network(tmp_path / "source")[1]
    pairs = [Pair(source, target[: 25 - 6 * i]) for i, source in enumerate(sources)]
    expected = torch.cat([reference_logits(reference, p.source, p.target) for p in pairs])
    ours = network.words(target_states(network, pairs)).detach()
    torch.testing.assert_close(ours, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)

    copy = open_reference(plmforge.export(tmp_path / "source", out=tmp_path / "copy"))
    assert type(copy) is type(reference)
    assert torch.equal(*(reference_logits(m, sources[1], target) for m in (copy, reference)))
    assert reference_tokens(copy, sources[0], max_new_tokens=6) == reference_tokens(
        reference, sources[0], max_new_tokens=6
    )


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["t5", "gpt2", "llama", "bart"])
def test_gradients_match(tmp_path, name, recompute):
    reference, (_, network) = save_generator(tmp_path, name), open_network(tmp_path)
    for stack in network.stacks:
        stack.recompute = recompute
    pairs = [Pair([7, 8, 9, 1], [10, 11, 1]), Pair(list(range(6, 40)), list(range(40, 20, -1)))]
    Writing(network, pairs, smoothing=0.1).written(np.arange(2)).backward()
    for pair in pairs:
        logits = reference_logits.__wrapped__(reference, pair.source, pair.target)
        torch.nn.functional.cross_entropy(
            logits, torch.tensor(pair.target), reduction="sum", label_smoothing=0.1
        ).backward()
    grads = {key: weight.grad for key, weight in network.named_parameters()}
    ours = to_theirs(TABLES[name], network.config, grads)
    for key, weight in reference.named_parameters():
        torch.testing.assert_close(
            ours[key], weight.grad, atol=2e-4 * max(1, float(weight.grad.abs().max())), rtol=0
        )


@pytest.mark.parametrize("name", ["t5", "bart", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "length_penalty": 0.5, "early_stopping": "never", "min_new_tokens": 4},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 3},
    ],
)
def test_searches_match(tmp_path, name, options):
    reference = save_generator(tmp_path, name)
    # A token that it often chooses is made the end, so that beams finish at different lengths.
    common = np.bincount(
        reference_tokens(reference, [7, 8], max_new_tokens=12, num_beams=3, no_repeat_ngram_size=1)[
            2:5
        ]
    ).argmax()
    reference.generation_config.eos_token_id = [1, int(common)]
    reference.save_pretrained(tmp_path)
    writer = plmforge.load(tmp_path, device="cpu").writer
    assert_generates_alike(writer, reference, PROMPTS, max_new_tokens=14, **options)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("t5", lambda t: t.pop("decoder.final_layer_norm.weight"), "decoder.final_layer_norm"),
        ("llama", lambda t: t.pop("lm_head.weight"), "lm_head.weight"),
        ("gpt2", lambda t: t.update({"transformer.odd": torch.zeros(1)}), "transformer.odd"),
    ],
)
def test_a_missing_or_left_over_tensor_is_named(tmp_path, name, change, named):
    save_generator(tmp_path, name)
    change(tensors := load_file(tmp_path / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(plmforge.InputError, match=named):
        plmforge.load(tmp_path)


def test_a_setting_that_would_change_the_result_is_refused(tmp_path):
    save_generator(tmp_path, "gpt2", scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(plmforge.InputError, match="scale_attn_by_inverse_layer_idx"):
        plmforge.load(tmp_path)


@pytest.mark.parametrize("name", ["t5", "llama", "gpt_neox", "bart"])
def test_bf16_trains_and_generates(tmp_path, name):
    save_generator(tmp_path, name, noise=0.02)
    exact, rough = (plmforge.load(tmp_path, device="cpu", precision=p) for p in ("fp32", "bf16"))
    np.testing.assert_allclose(
        *(m.log_likelihoods(PROMPTS, PROMPTS) for m in (rough, exact)), rtol=0.02
    )
    assert len(rough.generate(PROMPTS, num_beams=2, max_new_tokens=4)) == 4
    options = {"model": tmp_path, "precision": "bf16", "epochs": 2, "lr": 3e-3}
    report = plmforge.train(topics(40), out=tmp_path / "model", **options).report
    assert report["history"][-1]["loss"] < report["loss_before"]


def test_bytes_are_a_vocabulary(tmp_path):
    save_generator(tmp_path, "t5:untied", vocab_size=384)
    (tmp_path / "tokenizer.json").unlink()
    (theirs := transformers.ByT5Tokenizer()).save_pretrained(tmp_path)
    prompter, text = plmforge.load(tmp_path).writer.prompter, "Où {\n我<extra_id_3>"
    assert prompter.sources([text]) == [theirs(text).input_ids]
    assert prompter.text([], prompter.targets([text[:6]])[0]) == text[:6]
    assert prompter.text([], prompter.targets([text[:6]])[0][:-2]) == text[:5] + "\ufffd"


def test_the_tokenizer_of_ctrl(tmp_path):
    save_generator(tmp_path, "ctrl")
    (tmp_path / "tokenizer.json").unlink()
    names = "<unk> l@@ o@@ w@@ e@@ lo@@ low er r w Links".split()
    (tmp_path / "vocab.json").write_text(json.dumps({name: i for i, name in enumerate(names)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nl o\nlo w</w>\ne r</w>\n")
    theirs = transformers.CTRLTokenizer(tmp_path / "vocab.json", tmp_path / "merges.txt")
    prompter = plmforge.load(tmp_path).writer.prompter
    assert prompter.sources(["low  lower z"]) == [theirs("low  lower z").input_ids]
    assert prompter.text([], prompter.sources(["low lower"])[0]) == "low lower"


@pytest.mark.hub
def test_a_sentencepiece_file_gives_the_ids_of_its_conversion(tmp_path):
    from huggingface_hub import hf_hub_download

    from plmforge.checkpoints.generators.tokenizers import read_backend

    (tmp_path / "spiece.model").symlink_to(hf_hub_download("google-t5/t5-small", "spiece.model"))
    theirs, text = (
        transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        "Ｈéllo,  ½ wörld\n<extra_id_7> x",
    )
    assert read_backend(tmp_path, "t5", {}).encode(text).ids == theirs(text).input_ids


def test_bart_classifies_by_its_decoder(tmp_path):
    config = save_generator(tmp_path, "bart", num_labels=3).config
    reference = transformers.BartForSequenceClassification(config).eval()
    with torch.no_grad():
        for weight in reference.parameters():
            weight += 0.2 * torch.randn_like(weight)
    reference.save_pretrained(tmp_path)
    pairs = list(zip(PROMPTS, PROMPTS[::-1], strict=True))
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        PROMPTS, PROMPTS[::-1], padding=True, return_tensors="pt", return_token_type_ids=False
    )
    expected = reference(**inputs).logits.softmax(1).detach()
    np.testing.assert_allclose(
        plmforge.load(tmp_path, device="cpu").scores(pairs), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("google-t5/t5-small", marks=pytest.mark.hub),
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.hub),
        *(
            pytest.param(name, marks=pytest.mark.large)
            for name in (
                "openai-community/gpt2",
                "google/flan-t5-small",
                "facebook/bart-base",
                "EleutherAI/pythia-70m",
                "HuggingFaceTB/SmolLM2-135M-Instruct",
            )
        ),
    ],
)
def test_published_models_match(name):
    reference, writer = open_reference(name), plmforge.load(name, device="cpu").writer
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert writer.prompter.sources(HUB_PROMPTS) == tokenizer(HUB_PROMPTS).input_ids
    assert_logits_alike(writer, reference, HUB_PROMPTS, tokenizer(HUB_PROMPTS[0]).input_ids)
    assert_generates_alike(writer, reference, HUB_PROMPTS, max_new_tokens=24)
    if reference.config.is_encoder_decoder:
        assert_generates_alike(writer, reference, HUB_PROMPTS, max_new_tokens=24, num_beams=4)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "Hi {x}"}]
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert writer.prompter.sources([messages]) == [expected]

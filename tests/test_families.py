"""Each family against transformers, on tiny random models."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.implementations import ByteLevelBPETokenizer

import plmforge
from plmforge import InputError
from plmforge.checkpoints.families import FAMILIES as TABLES
from plmforge.checkpoints.translate import to_theirs
from plmforge.checkpoints.vocabulary import read_tokenizer
from plmforge.tasks.batches import make_batch
from plmforge.text.windows import tokenize
from tests.helpers import (
    FAMILIES,
    VOCABULARY,
    WINDOW,
    assert_states_match,
    open_network,
    reference_inputs,
    save_reference,
    sentence,
)

RNG = random.Random(0)
SINGLES = [(sentence(RNG, words),) for words in (1, 30, 7, 7, 19)]
PAIRS = [(sentence(RNG, a), sentence(RNG, b)) for a, b in ((1, 9), (20, 12), (3, 1))]
CLASSIFIER = "AutoModelForSequenceClassification"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_family_is_tested():
    assert FAMILIES.keys() == TABLES.keys()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "kind", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForTokenClassification"]
)
def test_hidden_states_match(tmp_path, family, kind):
    reference = save_reference(tmp_path, family, kind)
    assert_states_match(tmp_path, reference, SINGLES)
    assert_states_match(tmp_path, reference, PAIRS)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match(tmp_path, family):
    reference = save_reference(tmp_path, family, CLASSIFIER, num_labels=3)
    labels = torch.tensor([0, 2, 1])
    expected = reference(**reference_inputs(tmp_path, PAIRS), labels=labels)
    expected.loss.backward()

    checkpoint, network = open_network(tmp_path)
    logits = network(make_batch(checkpoint.tokenize(PAIRS), np.arange(3), 1000))
    torch.nn.functional.cross_entropy(logits, labels).backward()

    torch.testing.assert_close(logits, expected.logits, atol=1e-5, rtol=1e-5)
    ours, theirs = ({n: w.grad for n, w in m.named_parameters()} for m in (network, reference))
    ours = to_theirs(TABLES[family], network.config, ours)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("padding_id", [0, 1, 3])
def test_roberta_at_full_length(tmp_path, padding_id):
    reference = save_reference(tmp_path, "roberta", pad_token_id=padding_id)
    checkpoint, network = open_network(tmp_path)
    assert checkpoint.config.window == WINDOW - padding_id - 1
    windows = checkpoint.tokenize([(sentence(RNG, checkpoint.config.window - 2),)])
    windows.ids[windows.ids == padding_id] = 4  # In this vocabulary, 3 also ends a text.
    [pack] = make_batch(windows, np.arange(1), 1000).packs
    assert len(pack.layout.lengths) == 1
    expected = reference(torch.tensor(pack.ids)[None]).last_hidden_state[0]
    torch.testing.assert_close(
        network.encoder(pack.ids, pack.layout)[0], expected, atol=1e-4, rtol=0
    )


def test_sharded_weights(tmp_path):
    reference = save_reference(tmp_path, "bert", shard_size="40KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert_states_match(tmp_path, reference, SINGLES)
    shards[1].unlink()
    with pytest.raises(InputError, match=shards[1].name):
        plmforge.load(tmp_path)


def test_old_pickled_weights(tmp_path):
    reference = save_reference(tmp_path, "bert", "AutoModelForPreTraining")
    (tmp_path / "model.safetensors").unlink()
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in reference.state_dict().items()
    }
    torch.save(old, tmp_path / "pytorch_model.bin")
    assert_states_match(tmp_path, reference, SINGLES)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_no_code_in_a_pickle_runs(tmp_path):
    save_reference(tmp_path, "bert")
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": LeavesAMark()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        plmforge.load(tmp_path)
    assert not Path("mark").exists()


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("encoder.layer.1.output.dense.bias", None),
        ("encoder.layer.1.output.dense.bias", torch.zeros(5)),
        ("encoder.layer.3.output.dense.bias", torch.zeros(32)),
    ],
    ids=["missing", "misshapen", "left over"],
)
def test_an_error_names_the_tensor(tmp_path, name, tensor):
    save_reference(tmp_path, "bert")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors.pop(name, None)
    save_file(
        tensors if tensor is None else tensors | {name: tensor}, tmp_path / "model.safetensors"
    )
    with pytest.raises(InputError, match=name):
        plmforge.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": 10**12}, "hidden_size"),
        ({"hidden_size": 2**18, "vocab_size": 2**24}, "word_embeddings"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_attention_heads": 5}, "query"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "mish"}, "mish"),
        ({"model_type": "other"}, "'other'"),
        ({"format_version": 99}, "Upgrade"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, changes, cause):
    save_reference(tmp_path, "bert")
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=cause):
        plmforge.load(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_named(tmp_path, file):
    save_reference(tmp_path / "m", "bert")
    path = tmp_path / "m" / file
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=file.split(".")[0]):
        plmforge.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("rerank", {"num_labels": 1}),
        ("regression", {"num_labels": 1, "problem_type": "regression"}),
        ("multilabel", {"problem_type": "multi_label_classification"}),
    ],
)
def test_other_heads_do_not_pass_as_classifiers(tmp_path, kind, changes):
    save_reference(tmp_path, "bert", CLASSIFIER, **changes)
    assert plmforge.load(tmp_path).config.task.kind == kind


@pytest.mark.parametrize("lower", [True, False])
def test_vocab_txt(tmp_path, lower):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower}))
    pair = ("Paris was good!", "the [MASK] café")
    expected = transformers.BertTokenizer.from_pretrained(tmp_path)(*pair)
    windows = tokenize(read_tokenizer(tmp_path), [pair], 99)
    assert windows.ids.tolist() == expected["input_ids"]
    assert windows.segments.tolist() == expected["token_type_ids"]


def test_merges_txt(tmp_path):
    trained = ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator([s for (s,) in SINGLES], 300, special_tokens=specials)
    trained.save_model(str(tmp_path))
    pair = ("Paris was good 🙂", "the old café")
    expected = transformers.RobertaTokenizer.from_pretrained(tmp_path)(*pair)
    assert tokenize(read_tokenizer(tmp_path), [pair], 99).ids.tolist() == expected["input_ids"]


def test_a_vocabulary_changed_under_the_same_path_is_used(tmp_path):
    save_reference(tmp_path, "bert")
    soup, bread = plmforge.load(tmp_path).embed(["soup", "bread"])
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace('"soup"', '"spare"').replace('"bread"', '"soup"'))
    [changed] = plmforge.load(tmp_path).embed(["soup"])
    np.testing.assert_allclose(changed, bread, atol=1e-5)
    assert not np.allclose(changed, soup, atol=1e-2)


@pytest.mark.parametrize("local_attention", [6, 128])
def test_modernbert_on_long_texts(tmp_path, local_attention):
    """These are long enough for local layers to run in bands."""
    changes = {"max_position_embeddings": 700, "local_attention": local_attention}
    changes |= dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
    reference = save_reference(tmp_path, "modernbert", CLASSIFIER, **changes)
    texts = [(sentence(RNG, words),) for words in (600, 3, 270)]
    assert_states_match(tmp_path, reference, texts)
    expected = reference(**reference_inputs(tmp_path, texts)).logits
    checkpoint, network = open_network(tmp_path)
    logits = network(make_batch(checkpoint.tokenize(texts), np.arange(3), 1000))
    (logits.sum() + expected.sum()).backward()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    ours, theirs = network.encoder.embedding.tokens, reference.get_input_embeddings()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad, atol=1e-4, rtol=1e-3)


def test_modernbert_reads_the_config_of_transformers_4(tmp_path):
    save_reference(tmp_path, "modernbert")
    path = tmp_path / "config.json"
    content = json.loads(path.read_text())
    del content["layer_types"], content["rope_parameters"]
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 50.0, "local_rope_theta": 20.0}
    path.write_text(json.dumps(content | older))
    assert_states_match(tmp_path, transformers.AutoModel.from_pretrained(tmp_path), SINGLES)

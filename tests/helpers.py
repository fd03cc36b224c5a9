"""Tiny reference models, and synthetic rows whose label is given away by a few words."""

import csv
import random
import string
import subprocess
import sys

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from plmforge.checkpoints.folder import read_checkpoint
from plmforge.nn.network import Network
from plmforge.objectives.supervised import Classifying
from plmforge.tasks.classification import Classification, class_weights

TOPICS = {
    "food": ["bread", "soup", "cheese"],
    "sport": ["goal", "match", "coach"],
    "travel": ["train", "hotel", "ticket"],
    "music": ["piano", "song", "choir"],
}
FILLER = "a an the my our their one two old new good bad big small was is had saw and or".split()
WORDS = [*FILLER, *(word for words in TOPICS.values() for word in words), "Paris", "paris"]
CHARACTERS = string.ascii_letters + string.digits + string.punctuation
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = list(dict.fromkeys([*SPECIALS, *WORDS, *CHARACTERS, *(f"##{c}" for c in CHARACTERS)]))
WINDOW = 48
BRIEF = {"length": 32, "batch_tokens": 256, "dev_tokens": 600}
SMALL = BRIEF | {"architecture": {"width": 32, "layers": 2, "heads": 2}}

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 40,
    "max_position_embeddings": WINDOW,
}
FAMILIES = {
    "bert": SIZES,
    "roberta": {**SIZES, "pad_token_id": 0, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": {**SIZES, "pad_token_id": 0, "type_vocab_size": 1},
    "distilbert": {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 40},
    "albert": {**SIZES, "embedding_size": 16, "num_hidden_layers": 4, "num_hidden_groups": 2},
    "electra": {**SIZES, "embedding_size": 16},
    "modernbert": {
        **SIZES,
        "num_hidden_layers": 4,
        "local_attention": 6,
        "pad_token_id": 0,
        **dict.fromkeys(["cls_token_id", "bos_token_id"], 2),
        **dict.fromkeys(["sep_token_id", "eos_token_id"], 3),
    },
}


def make_tokenizer(segments=True):
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1" if segments else "[CLS] $A [SEP] [SEP] $B [SEP]",
        special_tokens=[("[CLS]", 2), ("[SEP]", 3)],
    )
    return tokenizer


def save_reference(folder, family, kind="AutoModel", noise=0.2, shard_size="1GB", **changes):
    """Every weight is perturbed, so that a swapped bias or norm cannot go unnoticed."""
    torch.manual_seed(0)
    fields = {"vocab_size": len(VOCABULARY), **FAMILIES[family], **changes}
    config = transformers.AutoConfig.for_model(family, **fields)
    model = getattr(transformers, kind).from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += noise * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size=shard_size)
    segments = getattr(config, "type_vocab_size", 0) > 1
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer(segments),
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_input_names=["input_ids", *["token_type_ids"] * segments, "attention_mask"],
    ).save_pretrained(folder)
    return model


def reference_inputs(model, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sides = [list(side) for side in zip(*texts, strict=True)]
    # ALBERT's tokenizer class leaves out the segment ids that the model was trained with.
    segments = transformers.AutoConfig.from_pretrained(model).model_type == "albert" or None
    return tokenizer(*sides, padding=True, return_tensors="pt", return_token_type_ids=segments)


def assert_states_match(model, reference, texts):
    """Our last hidden states against those of transformers, on one uneven batch."""
    import plmforge

    inputs = reference_inputs(model, texts)
    with torch.no_grad():
        expected = reference.base_model(**inputs).last_hidden_state
    ours = plmforge.load(model, precision="fp32", device="cpu").embed(texts, pooling="none")
    for states, wanted, mask in zip(ours, expected, inputs["attention_mask"], strict=True):
        np.testing.assert_allclose(states, wanted[mask.bool()], atol=1e-4, rtol=0)


def open_network(folder):
    checkpoint = read_checkpoint(folder)
    network = Network.of(checkpoint.config.network, checkpoint.weights, torch.device("cpu"))
    return checkpoint, network


def classifying(folder, texts, classes, counts, balanced=False, **options):
    (checkpoint, network), counts = open_network(folder), np.array(counts)
    task = Classification(checkpoint.config.task, class_weights(counts, balanced=balanced))
    encoded = task.encode(checkpoint, texts)
    return Classifying(network, task, encoded, classes, "accuracy", counts=counts, **options)


def sentence(rng, words):
    return " ".join(rng.choices(FILLER, k=words))


def make_rows(count, labels=("food", "sport", "travel"), seed=0):
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        label = labels[index % len(labels)]
        words = [*rng.choices(TOPICS[label], k=4), *rng.choices(FILLER, k=rng.randint(4, 9))]
        rng.shuffle(words)
        rows.append({"text": " ".join(words), "label": label})
    return rows


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def command(*arguments):
    return [sys.executable, "-m", "plmforge", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def make_documents(count, seed=0):
    """Each keeps to one topic, and each topic word is followed by a word of its own."""
    rng = random.Random(seed)
    followers = dict(zip((w for words in TOPICS.values() for w in words), FILLER, strict=False))
    documents = []
    for _ in range(count):
        topic = TOPICS[rng.choice(list(TOPICS))]
        sentences = (
            " ".join(f"{w} {followers[w]}" for w in rng.choices(topic, k=rng.randint(2, 5))) + "."
            for _ in range(rng.randint(2, 9))
        )
        documents.append(list(sentences))
    return documents


def write_corpus(path, documents):
    path.write_text("\n\n".join(map("\n".join, documents)) + "\n", encoding="utf-8")
    return path

"""One two-way table for each transformers family: config keys, and module names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from plmforge.nn.config import Activation


@dataclass(frozen=True)
class Family:
    architecture: str
    """The stem of transformers' class names."""
    prefix: str
    """Where a model with a head keeps its encoder."""
    embedding: Mapping[str, str]
    layer_stem: str
    layer: Mapping[str, str]
    head: Mapping[str, str]
    head_activation: Activation
    defaults: Mapping[str, Any]
    """Config values that a file may leave out, under BERT's names."""
    renamed_keys: Mapping[str, str | None] = field(default_factory=dict)
    """BERT's config keys that this family spells otherwise, or lacks."""
    positions_follow_padding: bool = False
    always_projected: bool = False


BERT = Family(
    architecture="Bert",
    prefix="bert",
    embedding={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "features.segment": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
    },
    layer_stem="encoder.layer.{}",
    layer={
        "mixer.query": "attention.self.query",
        "mixer.key": "attention.self.key",
        "mixer.value": "attention.self.value",
        "mixer.output": "attention.output.dense",
        "mixer_norm": "attention.output.LayerNorm",
        "feed_forward.up": "intermediate.dense",
        "feed_forward.down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    head={"dense": "bert.pooler.dense", "output": "classifier"},
    head_activation="tanh",
    defaults={
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "pad_token_id": 0,
    },
    renamed_keys={"embedding_size": None, "num_hidden_groups": None},
)

ROBERTA = replace(
    BERT,
    architecture="Roberta",
    prefix="roberta",
    head={"dense": "classifier.dense", "output": "classifier.out_proj"},
    defaults={**BERT.defaults, "pad_token_id": 1},
    positions_follow_padding=True,
)

ELECTRA = replace(
    BERT,
    architecture="Electra",
    prefix="electra",
    embedding={**BERT.embedding, "projection": "embeddings_project"},
    head=ROBERTA.head,
    head_activation="gelu",
    defaults={**BERT.defaults, "embedding_size": 128},
    renamed_keys={"num_hidden_groups": None},
)

ALBERT = Family(
    architecture="Albert",
    prefix="albert",
    embedding={**BERT.embedding, "projection": "encoder.embedding_hidden_mapping_in"},
    layer_stem="encoder.albert_layer_groups.{}.albert_layers.0",
    layer={
        "mixer.query": "attention.query",
        "mixer.key": "attention.key",
        "mixer.value": "attention.value",
        "mixer.output": "attention.dense",
        "mixer_norm": "attention.LayerNorm",
        "feed_forward.up": "ffn",
        "feed_forward.down": "ffn_output",
        "feed_forward_norm": "full_layer_layer_norm",
    },
    head={"dense": "albert.pooler", "output": "classifier"},
    head_activation="tanh",
    defaults={
        **ELECTRA.defaults,
        "hidden_act": "gelu_new",
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        "num_hidden_groups": 1,
    },
    always_projected=True,
)

DISTILBERT = Family(
    architecture="DistilBert",
    prefix="distilbert",
    embedding=BERT.embedding,
    layer_stem="transformer.layer.{}",
    layer={
        "mixer.query": "attention.q_lin",
        "mixer.key": "attention.k_lin",
        "mixer.value": "attention.v_lin",
        "mixer.output": "attention.out_lin",
        "mixer_norm": "sa_layer_norm",
        "feed_forward.up": "ffn.lin1",
        "feed_forward.down": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    },
    head={"dense": "pre_classifier", "output": "classifier"},
    head_activation="relu",
    defaults={**BERT.defaults, "type_vocab_size": 0},
    renamed_keys={
        **BERT.renamed_keys,
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "layer_norm_eps": None,
        "type_vocab_size": None,
    },
)

FAMILIES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, architecture="XLMRoberta"),
    "distilbert": DISTILBERT,
    "albert": ALBERT,
    "electra": ELECTRA,
}

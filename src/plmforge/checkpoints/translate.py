"""Applies a family's table, in either direction."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from plmforge.checkpoints.families import FAMILIES, Family
from plmforge.nn.config import MAX_DEPTH, NetworkConfig, Rate, Rows, TransformerConfig, Width
from plmforge.nn.network import Network
from plmforge.support.errors import InputError, listing
from plmforge.support.values import Value

Depth = Annotated[int, Field(ge=1, le=MAX_DEPTH)]
ACTIVATION_NAMES = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}


class PublishedConfig(Value):
    """The keys of a transformers config that decide what is computed, under BERT's names."""

    vocab_size: Rows
    hidden_size: Width
    embedding_size: Width | None = None
    num_hidden_layers: Depth
    num_hidden_groups: Depth | None = None
    num_attention_heads: Width
    intermediate_size: Width
    hidden_act: str
    hidden_dropout_prob: Rate
    attention_probs_dropout_prob: Rate
    layer_norm_eps: float
    max_position_embeddings: Rows
    type_vocab_size: Annotated[int, Field(ge=0)]
    pad_token_id: int | None
    # Any other value would change the result without changing a tensor's name.
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    inner_group_num: Literal[1] = 1


def find_family(model_type: object, source: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"{source} is of type {model_type!r}. plmforge has {listing(FAMILIES)}.")
    return FAMILIES[model_type]


def _keys(family: Family) -> dict[str, str]:
    """BERT's name, and the family's own, for each key that it has."""
    spelt = {key: family.renamed_keys.get(key, key) for key in PublishedConfig.model_fields}
    return {key: own for key, own in spelt.items() if own}


def read_config(family: Family, content: Mapping[str, Any], source: object) -> TransformerConfig:
    given = {key: content[own] for key, own in _keys(family).items() if own in content}
    config = PublishedConfig.parse({**family.defaults, **given}, source)
    width, depth = config.hidden_size, config.num_hidden_layers
    distinct = config.num_hidden_groups or depth
    embedding_width = config.embedding_size or width
    layer = {
        "mixer": {
            "heads": config.num_attention_heads,
            "head_width": width // config.num_attention_heads,
            "dropout": config.attention_probs_dropout_prob,
        },
        "feed_forward": {
            "width": config.intermediate_size,
            "activation": ACTIVATION_NAMES.get(config.hidden_act, config.hidden_act),
        },
    }
    offset = (config.pad_token_id or 0) + 1 if family.positions_follow_padding else 0
    fields = {
        "width": width,
        "embedding": {
            "vocabulary": config.vocab_size,
            "width": embedding_width,
            "positions": {"rows": config.max_position_embeddings, "offset": offset},
            "features": {"segment": config.type_vocab_size} if config.type_vocab_size else {},
            "projected": family.always_projected or embedding_width != width,
        },
        "layers": [layer] * distinct,
        "order": [int(index / (depth / distinct)) for index in range(depth)],
        "norm": {"eps": config.layer_norm_eps},
        "dropout": config.hidden_dropout_prob,
    }
    return TransformerConfig.parse(fields, source)


def write_config(family: Family, config: TransformerConfig, padding_id: int) -> dict[str, Any]:
    layer, embedding = config.layers[0], config.embedding
    activation = layer.feed_forward.activation
    published = PublishedConfig(
        vocab_size=embedding.vocabulary,
        hidden_size=config.width,
        embedding_size=embedding.width,
        num_hidden_layers=len(config.order),
        num_hidden_groups=len(config.layers),
        num_attention_heads=layer.mixer.heads,
        intermediate_size=layer.feed_forward.width,
        hidden_act="gelu_new" if activation == "gelu_tanh" else activation,
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=layer.mixer.dropout,
        layer_norm_eps=config.norm.eps,
        max_position_embeddings=embedding.positions.rows,
        type_vocab_size=embedding.features.get("segment", 0),
        pad_token_id=embedding.positions.offset - 1 if embedding.positions.offset else padding_id,
    ).model_dump(exclude_unset=True)
    content = {own: published[key] for key, own in _keys(family).items() if key in published}
    if read_config(family, content, "The exported config") != config:
        raise InputError(f"transformers' {family.architecture} cannot hold this model's shape.")
    return content


def tensor_names(family: Family, config: NetworkConfig) -> dict[str, str]:
    """Our name for each tensor, and its name in a transformers model with a head."""
    modules = {f"embedding.{ours}": theirs for ours, theirs in family.embedding.items()}
    for index in range(len(config.encoder.layers)):
        for ours, theirs in family.layer.items():
            modules[f"layers.{index}.{ours}"] = f"{family.layer_stem.format(index)}.{theirs}"
    modules = {f"encoder.{ours}": f"{family.prefix}.{theirs}" for ours, theirs in modules.items()}
    modules |= {f"head.{ours}": theirs for ours, theirs in family.head.items()}
    parts = {name: name.rpartition(".") for name in Network.shapes(config)}
    return {name: f"{modules[module]}.{leaf}" for name, (module, _, leaf) in parts.items()}

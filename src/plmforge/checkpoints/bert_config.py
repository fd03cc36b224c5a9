"""The config of transformers' BERT and of the families that follow it, in both directions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from plmforge.checkpoints.families import Family, our_activation, their_activation
from plmforge.nn.config import Depth, NetworkConfig, Rate, Rows, Width
from plmforge.support.values import Value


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
    tie_word_embeddings: bool = True
    # Any other value would change the result without changing a tensor's name.
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    inner_group_num: Literal[1] = 1


def _keys(family: Family) -> dict[str, str]:
    """BERT's name, and the family's own, for each key that it has."""
    spelt = {key: family.renamed_keys.get(key, key) for key in PublishedConfig.model_fields}
    return {key: own for key, own in spelt.items() if own}


def read(family: Family, content: Mapping[str, Any], source: object) -> NetworkConfig:
    given = {key: content[own] for key, own in _keys(family).items() if own in content}
    config = PublishedConfig.parse({**family.defaults, **given}, source)
    width, depth = config.hidden_size, config.num_hidden_layers
    distinct = config.num_hidden_groups or depth
    embedding_width = config.embedding_size or width
    activation = our_activation(config.hidden_act)
    layer = {
        "mixer": {
            "heads": config.num_attention_heads,
            "head_width": width // config.num_attention_heads,
            "dropout": config.attention_probs_dropout_prob,
        },
        "feed_forward": {"width": config.intermediate_size, "activation": activation},
    }
    offset = (config.pad_token_id or 0) + 1 if family.positions_follow_padding else 0
    encoder = {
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
    heads = {
        "next_sentence": {"outputs": 2, "hidden": "tanh"},
        "sentence_order": {"outputs": 2, "hidden": "tanh"},
        "replaced": {"outputs": 1, "hidden": activation},
    }
    fields = {
        "encoder": encoder,
        "pooling": "first",
        "head": {"outputs": 1, "hidden": family.head_activation},
        "words": {
            "activation": family.word_activation or activation,
            "tied": config.tie_word_embeddings,
        },
        "heads": {name: head for name, head in heads.items() if family.holds(name)},
    }
    return NetworkConfig.parse(fields, source)


def write(family: Family, network: NetworkConfig, padding_id: int) -> dict[str, Any]:
    config = network.encoder
    layer, embedding = config.layers[0], config.embedding
    published = PublishedConfig(
        vocab_size=embedding.vocabulary,
        hidden_size=config.width,
        embedding_size=embedding.width,
        num_hidden_layers=len(config.order),
        num_hidden_groups=len(config.layers),
        num_attention_heads=layer.attention.heads,
        intermediate_size=layer.feed_forward.width,
        hidden_act=their_activation(layer.feed_forward.activation),
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=layer.mixer.dropout,
        layer_norm_eps=config.norm.eps,
        max_position_embeddings=embedding.positions.rows,
        type_vocab_size=embedding.features.get("segment", 0),
        pad_token_id=embedding.positions.offset - 1 if embedding.positions.offset else padding_id,
        tie_word_embeddings=not network.words or network.words.tied,
    ).model_dump(exclude_unset=True)
    return {own: published[key] for key, own in _keys(family).items() if key in published}

"""The likeliest tokens for each mask in a text."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from plmforge.checkpoints.model import Checkpoint
from plmforge.inference.torch_engine import TorchEngine
from plmforge.nn.heads import rows_at_once
from plmforge.nn.network import Network
from plmforge.support.errors import InputError
from plmforge.tasks.batches import by_length
from plmforge.tasks.task import Prediction
from plmforge.text.windows import Text, in_chunks

# Either spelling works with any model. The space before it belongs to the hidden word.
MASK = re.compile(r"((?<!\s)\s+|)(?:\[MASK\]|<mask>)", re.IGNORECASE)
MOST_CHOICES = 1000


def fill_stream[Item](
    model: Checkpoint, engine: TorchEngine, items: Iterable[tuple[Item, Text]], top_k: int | None
) -> Iterator[tuple[Item, Prediction]]:
    for number, (beside, texts) in enumerate(in_chunks(items)):
        filled = _fill_masks(model, engine.network, texts, top_k, engine.hardware.pass_tokens)
        if number == 0 and not any(prediction["masks"] for prediction in filled):
            raise InputError(
                f"{model.name} fills masks, and the text has no [MASK]. It has no head that picks "
                "one label: give it one with `plmforge train DATA --model`."
            )
        yield from zip(beside, filled, strict=True)


def _fill_masks(
    checkpoint: Checkpoint,
    network: Network,
    texts: Sequence[Text],
    top_k: int | None,
    pass_tokens: int,
) -> list[Prediction]:
    """`{"filled", "masks"}` for each text. Each mask is filled as if the others stayed hidden."""
    if any(len(text) > 1 for text in texts):
        raise InputError("Masks are filled in single texts. Join the two halves of a pair.")
    if (top_k or 1) > MOST_CHOICES:
        raise InputError(f"--top-k is {top_k}, over the limit of {MOST_CHOICES:,} for a mask.")
    tokenizer, mask_id = checkpoint.tokenizer, checkpoint.mask_id
    name = tokenizer.name(mask_id)
    marked = [text.replace(name, "[MASK]") for (text,) in texts]
    windows = checkpoint.tokenize([(MASK.sub(lambda _: name, text),) for text in marked])
    found: list[list[list[tuple[int, float]]]] = [[] for _ in texts]
    wanted = np.flatnonzero([bool(MASK.search(text)) for text in marked])
    for places, batch in by_length(windows, wanted, pass_tokens):
        for pack in batch.packs:
            if len(tokens := np.flatnonzero(pack.ids == mask_id)):
                [states] = network.encoder(pack.ids, pack.layout, tokens)
                owners = wanted[places[pack.owners[pack.layout.sequences[tokens]]]]
                choices = _best(network, states, top_k or 1, tokenizer.size)
                for owner, best in zip(owners, choices, strict=True):
                    found[owner].append(best)
    return [_describe(checkpoint, *pair, bool(top_k)) for pair in zip(marked, found, strict=True)]


def _best(
    network: Network, states: torch.Tensor, count: int, size: int
) -> list[list[tuple[int, float]]]:
    choices = []
    for rows in states.split(rows_at_once(network.words.output[0])):
        scores, ids = network.words(rows).softmax(1)[:, :size].topk(min(count, size))
        choices += [
            list(zip(*row, strict=True)) for row in zip(ids.tolist(), scores.tolist(), strict=True)
        ]
    return choices


def _describe(
    checkpoint: Checkpoint, text: str, found: list[list[tuple[int, float]]], with_top: bool
) -> Prediction:
    tokenizer, masks = checkpoint.tokenizer, []
    for best in found:
        top = [{"token": tokenizer.decode([i]).strip(), "score": score} for i, score in best]
        masks.append(top[0] | ({"top_k": top} if with_top else {}))
    words = iter(masks)

    def fill(match: re.Match[str]) -> str:
        word = str(next(words)["token"])
        return word[2:] if word.startswith("##") and word[2:] else match[1] + word

    # Masks past --max-length were not read, and stay.
    return {"filled": MASK.sub(fill, text, len(masks)) if masks else text, "masks": masks}

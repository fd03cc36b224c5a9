"""LM-BFF (Gao et al. 2021): a classifier that fills a blank after the text with a label's word."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from plmforge.checkpoints.model import Checkpoint
from plmforge.nn.config import HeadConfig
from plmforge.nn.layout import Ints
from plmforge.nn.network import Network
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError, listing
from plmforge.tasks.batches import make_batch
from plmforge.text.windows import Text
from plmforge.training.warm_start import spread_over_classes
from plmforge.transfer.settings import Cloze

TEMPLATES = ("It was [MASK].", "This is about [MASK].", "A [MASK] one.", "Topic: [MASK].")
ROWS_PER_CLASS, MOST_DEV_ROWS, LIKELY_WORDS, SHOWN_TOKENS = 16, 128, 100, 24


class ClozeSearch:
    def __init__(
        self, base: Checkpoint, texts: Sequence[Text], classes: Ints, device: torch.device
    ) -> None:
        network = base.config.network
        if not network.words or network.encoder.embedding.width != network.encoder.width:
            raise InputError(
                f"lm-bff needs a masked-word head as wide as the layers, which {base.name} lacks. "
                "Try --model distilbert/distilbert-base-uncased."
            )
        self.base, self.texts, self.classes = base, texts, classes
        self.network = Network.of(network, base.weights, device).requires_grad_(False)

    def _ids(self, template: str) -> list[int]:
        if template.count("[MASK]") != 1:
            raise InputError(f"cloze.template needs one [MASK], as in {TEMPLATES[0]!r}.")
        before, after = self.base.tokenizer.encode(
            f" {template}".replace(" [MASK]", "[MASK]").split("[MASK]")
        )
        return [*before, self.base.mask_id, *after]

    def _framed(self, model: Checkpoint, ending: list[int]) -> Checkpoint:
        tokenizer = self.base.tokenizer.framed((), ending)
        closing = [token for piece in tokenizer.template(1) for token in piece.ids or ()]
        place = closing.index(self.base.mask_id) - len(closing)
        network = model.config.network.but(pooling="first", read_at=place)
        return replace(model, config=model.config.but(network=network), tokenizer=tokenizer)

    def _log_chances(self, template: str, rows: Ints) -> Tensor:
        """Of each word in the blank, `[rows, vocabulary]`."""
        model = self._framed(self.base, self._ids(template))
        self.network.config = model.config.network
        texts = model.tokenize(self.texts[row] for row in rows)
        states = self.network.pool(make_batch(texts, np.arange(len(rows)), 2048))
        return self.network.words(states)[:, : self.base.tokenizer.size].log_softmax(1).cpu()  # type: ignore[no-any-return]

    def _label_words(self, template: str, rows: Ints, count: int) -> list[int]:
        """Among the words likeliest for a class, the one that sets it apart most."""
        members = torch.from_numpy(self.classes[rows] == np.arange(count)[:, None]).float()
        means = (
            members / members.sum(1, keepdim=True).clamp(min=1) @ self._log_chances(template, rows)
        )
        words: list[int] = []
        for own, lead in zip(means, means - means.mean(0), strict=True):
            likely = own.topk(min(len(own), LIKELY_WORDS + count)).indices
            words.append(
                next(
                    w
                    for w in likely[lead[likely].argsort(descending=True)].tolist()
                    if w not in words
                )
            )
        return words

    def classifier(self, start: Checkpoint, settings: Cloze, train: Ints, dev: Ints) -> Checkpoint:
        assert start.config.task
        count, tokenizer, dev = (
            start.config.task.outputs,
            self.base.tokenizer,
            dev[:: 1 + len(dev) // MOST_DEV_ROWS],
        )
        rows, found = spread_over_classes(self.classes, train, 0)[: ROWS_PER_CLASS * count], []
        for template in [settings.template] if settings.template else TEMPLATES:
            words = self._label_words(template, rows, count)
            answers = self._log_chances(template, dev)[:, words].argmax(1).numpy()
            found.append(((answers == self.classes[dev]).mean(), template, words))
        _, template, words = max(found)
        named = listing(tokenizer.decode([word]).strip() for word in words)
        note(f"Template: {template!r}. Label words: {named}.")
        blank, shown = self._ids(template), []
        for row in rows[:count]:
            [text] = tokenizer.encode([" " + " ".join(self.texts[row])])
            filled = (words[self.classes[row]] if i == self.base.mask_id else i for i in blank)
            shown += [*text[:SHOWN_TOKENS], *filled]
        if not settings.demonstrations or len(shown) > start.config.window // 2:
            shown = []
        else:
            warn("The model will hold one training text of each class. See cloze.demonstrations.")
        return self._framed(self._with_word_head(start, words), [*blank, *shown])

    def _with_word_head(self, start: Checkpoint, words: list[int]) -> Checkpoint:
        own, (table, bias) = self.base.config.network.words, self.network.words.output
        assert own
        network = start.config.network
        head = HeadConfig(
            outputs=len(words), hidden=own.activation, bias=own.bias, norm=network.encoder.norm
        )
        weights = start.weights | {
            name.replace("words", "head"): tensor
            for name, tensor in self.base.weights.items()
            if name.startswith(("words.dense.", "words.norm."))
        }
        weights["head.output.weight"] = table[words].cpu()
        weights["head.output.bias"] = torch.zeros(len(words)) if bias is None else bias[words].cpu()
        return replace(
            start, config=start.config.but(network=network.but(head=head)), weights=weights
        )

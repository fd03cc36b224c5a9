"""The text side of `pretrain`: a vocabulary, tokens, and windows to train and to score on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from plmforge.checkpoints.vocabulary import read_vocabulary
from plmforge.objectives.sequences import Assembler, Pick
from plmforge.objectives.stream import Source, spread_picks
from plmforge.recipes.architectures import SIZES
from plmforge.recipes.base_models import judge_unknown
from plmforge.recipes.pretraining import Pretraining
from plmforge.support.console import note
from plmforge.support.errors import InputError
from plmforge.text.corpus.cache import cached_folder
from plmforge.text.corpus.documents import sample_lines
from plmforge.text.corpus.shards import Shard, prepare
from plmforge.text.corpus.sources import Corpus
from plmforge.text.corpus.windows import FEWEST_TOKENS, Spans, cut, held_out_ranges
from plmforge.text.tokenizer import UNKNOWN_TOKENS, Tokenizer
from plmforge.text.vocabularies.kinds import SAMPLE_CHARACTERS, train_vocabulary
from plmforge.text.vocabularies.restriction import restrict_vocabulary


def learn_vocabulary(
    corpora: Sequence[Corpus], recipe: Pretraining
) -> tuple[Tokenizer, dict[str, str]]:
    settings = recipe.vocabulary
    size = settings.size or SIZES[recipe.size].vocabulary

    def build(folder: Path) -> None:
        lines = sample_lines(corpora, recipe.corpus, SAMPLE_CHARACTERS)
        note(f"Training a {settings.kind} vocabulary of up to {size:,} tokens.")
        learnt = train_vocabulary(lines, settings, size)
        (folder / "tokenizer.json").write_text(learnt.to_json(), encoding="utf-8")

    texts = [(corpus.digest, corpus.share) for corpus in corpora]
    inputs = [texts, settings.model_dump(), size, recipe.corpus.model_dump()]
    return read_vocabulary(cached_folder("vocabulary", inputs, build))


def part_of_vocabulary(
    whole: Tokenizer, corpora: Sequence[Corpus], recipe: Pretraining
) -> Tokenizer:
    lines = sample_lines(corpora, recipe.corpus, SAMPLE_CHARACTERS // 10)
    used = np.fromiter(chain.from_iterable(whole.encode(lines)), np.int64)
    return restrict_vocabulary(
        whole, used, recipe.vocabulary.size or SIZES[recipe.size].vocabulary
    )[0]


@dataclass(frozen=True)
class Prepared:
    sources: list[Source]
    dev: list[tuple[Spans, float]]
    """Held-out windows, with their share of the score."""
    counts: np.ndarray
    """How often each token occurs in training, in the proportions of the mix."""
    identity: list[object]

    @property
    def tokens(self) -> int:
        return sum(source.train.tokens for source in self.sources)

    def dev_picks(self, tokens: int) -> list[Pick]:
        picks = []
        for spans, share in self.dev:
            # A pair's unrelated half is held-out text too, unless only one document is.
            several = spans.table[0, 2] != spans.table[-1, 2]
            picks += spread_picks(
                spans, spans if several else self.sources[0].train, tokens * share
            )
        return picks


def prepare_corpus(
    corpora: Sequence[Corpus],
    dev: Sequence[Corpus],
    tokenizer: Tokenizer,
    assemble: Assembler,
    recipe: Pretraining,
    never: Sequence[str] = (),
) -> Prepared:
    """`dev` is read first, so that its documents are dropped from the training text."""
    shards = prepare([*dev, *corpora], tokenizer, recipe.corpus, never)
    for shard in shards:
        check_unknown(shard, tokenizer, recipe.max_unknown)
    if (total := sum(int(shard.counts.sum()) for shard in shards[len(dev) :])) < FEWEST_TOKENS:
        raise InputError(
            f"{corpora[0].name} is too small: it has {total:,} tokens once duplicates are dropped, "
            f"and pre-training needs {FEWEST_TOKENS:,} at the very least."
        )
    sources, held, counts = [], [], np.zeros(tokenizer.size)
    for corpus, shard in zip(dev, shards, strict=False):
        spans, _ = cut(shard, assemble.room, recipe.whole_sentences, [])
        held.append((spans, corpus.share))
    for corpus, shard in zip(corpora, shards[len(dev) :], strict=True):
        ranges = [] if dev else held_out_ranges(shard)
        if assemble.relation and assemble.relation != "sentence_order":
            _check_documents(shard, len(ranges))
        share = corpus.share
        train, own = cut(shard, assemble.room, recipe.whole_sentences, ranges)
        sources.append(Source(train, share))
        held += [] if dev else [(own, share)]
        counts += _training_counts(shard, ranges) * (share * total / train.tokens)
    return Prepared(sources, held, counts, [shards[0].stem.parent.name, [s.share for s in sources]])


def _training_counts(shard: Shard, held_out: list[tuple[int, int]]) -> np.ndarray:
    counts = shard.counts.copy()
    for start, end in held_out:
        np.subtract.at(counts, shard.read(start, end), 1)
    return counts


def _check_documents(shard: Shard, held_out: int) -> None:
    if shard.documents - held_out < 2:
        raise InputError(
            f"{shard.name} is too small: this recipe pairs text from different documents, and only "
            "one is left to train on. Mark the documents with blank lines."
        )


def check_unknown(shard: Shard, tokenizer: Tokenizer, most: float) -> None:
    ids = [index for index in map(tokenizer.find, UNKNOWN_TOKENS) if index is not None]
    share = shard.counts[ids].sum() / shard.counts.sum()
    finding = f"{share:.0%} of the tokens in {shard.name} are unknown to the vocabulary."
    judge_unknown(share, most, finding, choice="one")

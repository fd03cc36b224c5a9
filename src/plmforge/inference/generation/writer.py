"""Continues prompts, and scores given continuations, in batches of bounded memory."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from typing import Any

import numpy as np

from plmforge.checkpoints.generation import Search
from plmforge.inference.generation.cache import Cache, Tokens, token_bytes
from plmforge.inference.generation.engines import Engine
from plmforge.inference.generation.search import Attempt, Chooser
from plmforge.support.console import warn
from plmforge.support.errors import InputError
from plmforge.tasks.prompts import Prompt, Prompter
from plmforge.tasks.task import Scores, first_uses, log_softmax

USUAL_NEW_TOKENS = 256
CHUNK_ROWS, MOST_ROWS, CACHE_BYTES = 1024, 64, 2**31
SCORED_AT_ONCE, LONGEST_BRANCH = 256, 16
SAMPLING = "temperature", "top_k", "top_p"


@dataclass(frozen=True)
class Continuation:
    text: str
    finish: str
    """`end` if the model ended it, `stop` at a stop string, or `length`."""
    tokens: list[int]


class Writer:
    def __init__(self, prompter: Prompter, engine: Engine, search: Search | None = None) -> None:
        self.prompter, self.engine, self.search = prompter, engine, search or prompter.own.search
        self._network, self._uses = prompter.model.config.network, Counter[bytes]()
        self._seed = secrets.randbits(64) if self.search.seed is None else self.search.seed

    def asked(self, options: Mapping[str, Any]) -> Writer:
        """With the settings of one call. Those that are `None` are the model's own."""
        given = {name: value for name, value in options.items() if value is not None}
        prompter, own, model = self.prompter, self.prompter.own, self.prompter.model
        advised = own.advised if given.pop("own_settings", False) else {}
        advised = {} if given.keys() & {"num_beams"} else advised
        advised = {
            k: v for k, v in advised.items() if k in SAMPLING or not given.keys() & {*SAMPLING}
        }
        own = own.but(chats=given.pop("chat", own.chats))
        if (name := given.pop("first_token", None)) is not None:
            if (first := model.tokenizer.find(name)) is None:
                raise InputError(f"The vocabulary has no token {name!r}.")
            own = own.but(first=first)
        cut = given.pop("max_length", prompter.cut)
        if cut is not None and cut < 1:
            raise InputError(f"--max-length is {cut}. Give 1 or more.")
        if isinstance(stop := given.get("stop"), str):
            given["stop"] = [stop]
        search = Search.parse(self.search.model_dump() | advised | given, "Settings")
        if search.samples and search.num_beams > 1:
            raise InputError("Choose either beams, or sampling by temperature, top-k and top-p.")
        return Writer(replace(prompter, own=own, cut=cut), self.engine, search)

    def generate(self, prompts: Sequence[Prompt], first: int = 1) -> list[Continuation]:
        return self.continued(self.prompter.sources(prompts, first))

    def continued(self, sources: Sequence[list[int]]) -> list[Continuation]:
        attempts = [*map(self.attempt, sources)]
        sizes = [len(each.prompt) + each.limit for each in attempts]
        for batch in self._batches(sources, sizes, self.search.num_beams):
            for _ in self.passes(_once([attempts[index] for index in batch])):
                pass
        return [Continuation(self.settled(a), a.finish or "", a.tokens) for a in attempts]

    def stream(self, prompt: Prompt) -> Iterator[str]:
        """The text in pieces."""
        attempt = self.attempt(self.prompter.sources([prompt])[0])

        def pieces() -> Iterator[str]:
            shown = 0
            for _ in self.passes(_once([attempt])):
                if piece := self.settled(attempt)[shown:]:
                    yield piece
                    shown += len(piece)

        return pieces()

    def passes(self, arrivals: Callable[[], Sequence[Attempt]]) -> Iterator[None]:
        """One batch, for as long as it has a text to write."""
        chooser = Chooser(self.prompter.own, self.search.num_beams)
        return chooser.run(Cache(self.engine, self._network), arrivals)

    def rows_that_fit(self, tokens: int) -> int:
        """In one batch, if the longest has so many tokens."""
        return max(1, min(MOST_ROWS, CACHE_BYTES // (token_bytes(self._network) * tokens)))

    def attempt(self, source: list[int]) -> Attempt:
        search, chance = self.search, None
        usual = max(USUAL_NEW_TOKENS, search.min_new_tokens)
        limit = min(search.max_new_tokens or usual, self.prompter.room(source))
        if search.samples:
            # A prompt's samples depend on the seed and on itself, and not on the other prompts.
            digest = hashlib.blake2b(np.array(source).tobytes(), digest_size=8).digest()
            self._uses[digest] += 1
            chance = np.random.default_rng([self._seed, int.from_bytes(digest), self._uses[digest]])
        reach = 4 * max(map(len, search.stop), default=0) + 2

        def stops(tokens: list[int]) -> bool:
            if not search.stop:
                return False
            text = self.prompter.text(tokens[:-reach] or source, tokens[-reach:])
            return any(stop in text for stop in search.stop)

        return Attempt(source, search, limit, chance, stops)

    def settled(self, attempt: Attempt) -> str:
        """The text up to any stop string. Whatever a later token might change is held back."""
        text, stops = self.prompter.text(attempt.prompt, attempt.tokens), self.search.stop
        text = text[: min((text.find(s) for s in stops if s in text), default=len(text))]
        if attempt.finish:
            return text
        whole = text.rstrip("\ufffd")  # A character's bytes may come in several tokens.
        begun = (n for s in stops for n in range(1, len(s)) if whole.endswith(s[:n]))
        return whole[: len(whole) - max(begun, default=0)]

    def _batches(
        self, sources: Sequence[list[int]], sizes: list[int], beams: int
    ) -> Iterator[list[int]]:
        order, start = sorted(range(len(sources)), key=lambda index: -len(sources[index])), 0
        while start < len(order):
            rows = self.rows_that_fit(max(sizes[i] for i in order[start : start + MOST_ROWS]))
            yield order[start : (start := start + max(1, rows // beams))]

    def log_chances(
        self, sources: Sequence[list[int]], targets: Sequence[list[int]]
    ) -> list[Scores]:
        """The log probability of each token of each target, after its source."""
        for number, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
            if len(target) > (room := self.prompter.room(source)):
                raise InputError(
                    f"Continuation {number:,} has {len(target):,} tokens, and {room:,} fit beside "
                    "its prompt. Shorten one, or cut the prompt with --max-length."
                )
        found, scored = [np.zeros(0)] * len(sources), [i for i, t in enumerate(targets) if t]
        sizes = [len(sources[index]) + len(targets[index]) for index in scored]
        for places in self._batches([sources[index] for index in scored], sizes, 1):
            batch = [scored[place] for place in places]
            distinct, owners = first_uses(tuple(sources[index]) for index in batch)
            wanted = [targets[index] for index in batch]
            longest = max(map(len, wanted))
            shares = len(distinct) < len(batch) and longest <= LONGEST_BRANCH
            prompts = distinct if shares else [sources[index] for index in batch]
            cache = Cache(self.engine, self._network)
            opened = cache, cache.admit(prompts, len(batch), longest)
            logs = (
                _branched(*opened, owners.tolist(), wanted) if shares else _forced(*opened, wanted)
            )
            for index, own in zip(batch, logs, strict=True):
                found[index] = np.array(own, float)
        return found


def _once(attempts: list[Attempt]) -> Callable[[], list[Attempt]]:
    arrivals = iter([attempts])
    return lambda: next(arrivals, [])


def _forced(cache: Cache, openings: list[Tokens], targets: list[list[int]]) -> list[list[float]]:
    texts = [[*own, *target[:-1]] for own, target in zip(openings, targets, strict=True)]
    # One row at a time stays in the processor's cache.
    rows = chain.from_iterable(cache.open(texts, [*map(len, targets)], SCORED_AT_ONCE))
    return [[log_softmax(next(rows))[token] for token in target] for target in targets]


def _branched(
    cache: Cache, openings: list[Tokens], owners: list[int], targets: list[list[int]]
) -> list[list[float]]:
    """Targets with the same source share its pass, and then go a token at a time."""
    logits = np.concatenate([*cache.open(openings, [1] * len(openings))])
    found, going = [list[float]() for _ in targets], [*enumerate(owners)]
    while True:
        logs = log_softmax(logits)  # type: ignore[arg-type]
        for index, row in going:
            found[index].append(logs[row, targets[index][len(found[index])]])
        if not (going := [(i, row) for i, row in going if len(found[i]) < len(targets[i])]):
            return found
        order = [going[place][0] for place in cache.branch([row for _, row in going])]
        logits = cache.feed([[targets[i][len(found[i]) - 1]] for i in order], [1] * len(order))
        going = [(index, row) for row, index in enumerate(order)]


def in_order[Item](
    writer: Writer, items: Iterable[tuple[Item, Prompt]]
) -> Iterator[tuple[Item, dict[str, Any]]]:
    """`{"output", "finish"}` for each prompt, in bounded memory. An item travels beside each."""
    for number, chunk in enumerate(batched(items, CHUNK_ROWS, strict=False)):
        found = writer.generate([prompt for _, prompt in chunk], 1 + number * CHUNK_ROWS)
        for (item, _), each in zip(chunk, found, strict=True):
            yield item, {"output": each.text, "finish": each.finish}


def warn_of_cuts(cut: int, count: int) -> None:
    if cut:
        warn(f"{cut:,} of {count:,} texts were cut short, by --max-new-tokens or the window.")

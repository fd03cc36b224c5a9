"""The choice of tokens: the likeliest, a sample, or the best of several beams."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from plmforge.checkpoints.generation import Generation, Search
from plmforge.inference.generation.cache import Cache
from plmforge.inference.generation.engines import Logits
from plmforge.tasks.task import log_softmax

GUESSED_TOKENS = 3


@dataclass
class Attempt:
    """The search for one prompt's continuation."""

    prompt: list[int]
    search: Search
    limit: int
    chance: np.random.Generator | None
    stops: Callable[[list[int]], bool]
    """Whether these tokens have reached a stop string."""
    tokens: list[int] = field(default_factory=list)
    """The result. Without beams, it grows as tokens are chosen."""
    finish: str | None = None
    """Setting it from outside takes the text out of its batch."""
    beams: list[tuple[float, list[int], str]] = field(default_factory=list)
    """The best finished ones, with their scores and their reasons."""


@dataclass(frozen=True)
class _Row:
    attempt: Attempt
    opening: Sequence[int]
    tokens: list[int]
    score: float = 0.0


@dataclass(frozen=True)
class Chooser:
    """Texts that share a batch may differ in all their settings but the number of beams."""

    own: Generation
    beams: int

    def run(self, cache: Cache, arrivals: Callable[[], Sequence[Attempt]]) -> Iterator[None]:
        """Yields after each pass. Before each, `arrivals` join the batch, and ended texts leave."""
        children: list[tuple[int, _Row]] = []
        while True:
            new = arrivals()
            children = [child for child in children if not child[1].attempt.finish]
            if not (children or new):
                return
            rows, guess, parts = list[_Row](), list[int](), []
            if children:
                rows = [children[i][1] for i in cache.branch([parent for parent, _ in children])]
                guess = _guess(rows[0]) if len(rows) == self.beams == 1 and not new else []
                fed = [row.tokens[-1:] + guess for row in rows]
                parts.append(cache.feed(fed, [1 + len(guess)] * len(rows)))
            if new:
                first, room = len(rows), max(attempt.limit for attempt in new)
                prompts = [attempt.prompt for attempt in new]
                openings = cache.admit(prompts, first + len(new) * self.beams, room, first)
                parts += cache.open(openings, [1] * len(new), first=first)
                rows += [
                    _Row(a, opening, a.tokens) for a, opening in zip(new, openings, strict=True)
                ]
            logits = np.concatenate(parts) if parts[1:] else parts[0]
            if self.beams > 1:
                children = self._branch(rows, logits)
            elif guess:
                cache.filled[0] -= self._verify(rows[0], guess, logits)
                children = [(0, rows[0])]
            else:
                children = [(i, row) for i, row in enumerate(rows) if self._extend(row, logits[i])]
            yield

    def _verify(self, row: _Row, guess: list[int], logits: Logits) -> int:
        """Choose as ever, for as long as that agrees with the guess. Returns the tokens wasted."""
        for index, scores in enumerate(logits):
            if not self._extend(row, scores) or row.tokens[-1:] != guess[index : index + 1]:
                break
        return len(guess) - index

    def _extend(self, row: _Row, scores: Logits) -> bool:
        """Add a token, and tell whether the text goes on."""
        self._constrain(row, scores)
        attempt, chance = row.attempt, row.attempt.chance
        row.tokens.append(
            sample(scores, attempt.search, chance) if chance else int(scores.argmax())
        )
        attempt.finish = self._finish(attempt, row.tokens)
        return not attempt.finish

    def _finish(self, attempt: Attempt, tokens: list[int]) -> str | None:
        full = len(tokens) == attempt.limit
        if tokens[-1] in self.own.ends and not (full and self.own.forces_end):
            return "end"
        return "stop" if attempt.stops(tokens) else "length" if full else None

    def _constrain(self, row: _Row, scores: Logits) -> None:
        own, search, count = self.own, row.attempt.search, len(row.tokens)
        if (penalty := search.repetition_penalty) != 1:  # Keskar et al. 2019.
            seen = [*row.opening, *row.tokens]
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if size := search.no_repeat_ngram_size:
            scores[_followers([*row.opening, *row.tokens], size - 1)[1]] = -np.inf
        if banned := [*own.banned, *own.ends * (count < search.min_new_tokens)]:
            scores[banned] = -np.inf
        forced = own.first if count == 0 else None
        forced = own.ends[0] if own.forces_end and count == row.attempt.limit - 1 else forced
        if forced is not None:
            scores[:], scores[forced] = -np.inf, 0

    def _branch(self, rows: list[_Row], logits: Logits) -> list[tuple[int, _Row]]:
        scores, groups = log_softmax(logits), dict[int, list[int]]()  # type: ignore[arg-type]
        # Enough that a full set of beams is left, even if the best candidates all end.
        count = min(max(2, 1 + len(self.own.ends)) * self.beams, logits.shape[1])
        for index, row in enumerate(rows):
            self._constrain(row, scores[index])
            groups.setdefault(id(row.attempt), []).append(index)
        children = []
        for group in groups.values():
            found = [
                (rows[index].score + float(scores[index, token]), index, token)
                for index in group
                for token in best(scores[index], count).tolist()
            ]
            children += self._survivors(rows, sorted(found, key=lambda each: -each[0])[:count])
        return children

    def _survivors(
        self, rows: list[_Row], found: list[tuple[float, int, int]]
    ) -> list[tuple[int, _Row]]:
        attempt, going = rows[found[0][1]].attempt, []
        search, width, power = attempt.search, self.beams, attempt.search.length_penalty
        for rank, (score, parent, token) in enumerate(found):
            if rank and score == -np.inf:
                break
            tokens = [*rows[parent].tokens, token]
            if not (finish := self._finish(attempt, tokens)):
                going.append((parent, _Row(attempt, rows[parent].opening, tokens, score)))
            elif rank < width:
                attempt.beams.append((score / len(tokens) ** power, tokens, finish))
        attempt.beams = sorted(attempt.beams, key=lambda beam: -beam[0])[:width]
        if going and len(attempt.beams) == width:
            leader, patient = going[0][1], search.early_stopping == "never" and power > 0
            hope = leader.score / (attempt.limit if patient else len(leader.tokens)) ** power
            going *= search.early_stopping is not True and hope > attempt.beams[-1][0]
        if not going:
            _, attempt.tokens, attempt.finish = attempt.beams[0]
        return going[:width]


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest scores, highest first."""
    # The maxima of `count` stretches give a floor that few scores reach.
    stretches = scores[: len(scores) // count * count].reshape(count, -1)
    places = np.flatnonzero(scores >= max(stretches.max(1).min(), np.finfo(scores.dtype).min))
    places = places if len(places) else np.arange(1)
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def sample(scores: Logits, search: Search, chance: np.random.Generator) -> int:
    """Nucleus sampling keeps the fewest tokens that reach `top_p` (Holtzman et al. 2020)."""
    tokens = best(scores, search.top_k) if search.top_k and search.top_k < len(scores) else None
    kept = scores if tokens is None else scores[tokens]
    odds = np.exp((kept - kept.max()) / max(search.temperature or 1, 1e-6))
    if search.top_p and search.top_p < 1:
        ranked = np.sort(odds)[::-1]
        sums = ranked.cumsum(dtype=np.float64)
        odds[odds < ranked[np.searchsorted(sums, search.top_p * sums[-1])]] = 0
    sums = odds.cumsum(dtype=np.float64)
    place = int(np.searchsorted(sums, chance.random() * sums[-1], "right"))
    return place if tokens is None else int(tokens[place])


def _followers(tokens: list[int], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The places that follow earlier uses of the last `size` tokens, and the tokens there."""
    text, places = np.array(tokens), np.arange(size, len(tokens))
    for back in range(1, min(size, len(tokens)) + 1):
        places = places[text[places - back] == text[-back]]
    return places, text[places]


def _guess(row: _Row) -> list[int]:
    """What followed the last two tokens before (Saxena 2023).

    A pass is bound by reading the weights, so checking a few more tokens costs little.
    """
    text = [*row.attempt.prompt, *row.tokens]
    places, _ = _followers(text, 2)
    room = min(GUESSED_TOKENS, row.attempt.limit - len(row.tokens) - 1)
    return text[places[-1] : places[-1] + room] if len(places) else []

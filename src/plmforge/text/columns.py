"""Which columns hold the text and the label: as asked, by name, or by content."""

import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any

from plmforge.support.errors import InputError, listing, unknown
from plmforge.support.values import Value

TEXT_NAMES = frozenset(
    "text texts sentence content body message review comment utterance query question "
    "description document tweet post input sms".split()
)
LABEL_NAMES = frozenset("label labels class category target intent sentiment topic tag y".split())
PAIR_NAMES = (
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)
USUAL_NAMES = TEXT_NAMES | LABEL_NAMES | {name for pair in PAIR_NAMES for name in pair}
USUAL_NAMES |= {"context", "answer", "answers", "choices", "anchor", "passage", "entities"}
NUMBER = re.compile(r"[-+−]?(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d+)?")


@lru_cache(4096)
def name_key(name: str) -> str:
    """One spelling for `Text Pair`, `text-pair` and `TEXT_PAIR`."""
    folded = unicodedata.normalize("NFKC", name).casefold().replace("\ufeff", "")
    return re.sub(r"[\s_-]+", "_", folded.strip())


class Columns(Value):
    """An unset role is one still to be found."""

    text: tuple[str, ...] = ()
    """Several are joined by line breaks."""
    pair: str | None = None
    label: str | None = None
    group: str | None = None
    time: str | None = None
    more: tuple[str, ...] = ()
    """Further texts, or lists of them: a question's choices, or a query's negatives."""
    flags: tuple[str, ...] = ()
    """In place of `label`, a column of ones and zeros for each label."""

    @classmethod
    def asked(cls, text: str | Sequence[str] | None, pair: str | None, **rest: Any) -> Columns:
        texts = [text] if isinstance(text, str) else text or ()
        return cls.parse({"text": texts, "pair": pair, **rest}, "Column names")

    def names(self) -> list[str]:
        single = self.pair, self.label, self.group, self.time
        return [name for name in (*self.text, *single, *self.more, *self.flags) if name]


@dataclass
class ColumnFinder:
    source: str
    present: Sequence[str]
    take_sample: Callable[[], Sequence[Mapping[str, Any]]]

    def find(self, asked: Columns, trained: Columns | None = None, *, labelled: bool) -> Columns:
        """Fill each role with the column asked for, else as in training, else the evident one."""
        text = tuple(map(self._require, asked.text))
        pair, label, group, time = (
            name and self._require(name)
            for name in (asked.pair, asked.label, asked.group, asked.time)
        )
        if trained:
            if not text and all(map(self._lookup, trained.text)):
                text = tuple(map(self._require, trained.text))
            pair = pair or self._lookup(trained.pair)
            label = label or (self._lookup(trained.label) if labelled else None)
        if not pair and (trained.pair if trained else not text):
            text, pair = self._usual_pair(text)
        if trained and bool(pair) != bool(trained.pair):
            raise InputError(
                f"The model reads pairs of texts. Name the second column of {self.source} with "
                "--pair-column."
                if trained.pair
                else "The model was trained on single texts, so it takes no --pair-column."
            )
        if trained and len(trained.text) > 1 and not text and not self._lookup("text"):
            lost = [name for name in trained.text if not self._lookup(name)]
            raise InputError(f"{self.source} lacks {listing(lost)}. Use --text-column.")
        taken = {*text, pair, label, group, time}
        text = text or (self._choose("text", TEXT_NAMES, self.is_prose, taken),)
        if labelled and not label:
            taken |= {*text}
            classes = any(self.is_categorical(c) for c in self.present if c not in taken)
            suits = self.is_categorical if classes else self.is_measured
            label = self._choose("label", LABEL_NAMES, suits, taken)
        if label and label in (*text, pair):
            raise InputError(f"{label!r} cannot be both the text and the label.")
        return Columns(text=text, pair=pair, label=label, group=group, time=time)

    def first_of(self, names: Iterable[str], taken: Container[str | None] = ()) -> str | None:
        return next((c for c in map(self._lookup, names) if c and c not in taken), None)

    def cells(self, column: str) -> list[Any]:
        """A sample of those that are filled."""
        return [row[column] for row in self._sample if row.get(column) not in (None, "")]

    def is_measured(self, column: str) -> bool:
        values, is_id = self._values(column), name_key(column).split("_")[-1] in ("id", "index")
        return bool(values) and not is_id and all(map(NUMBER.fullmatch, values))

    def unused_prose(self, chosen: Columns) -> list[str]:
        return [c for c in self.present if c not in chosen.names() and self.is_prose(c)]

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {name_key(column): column for column in reversed(self.present)}

    def _lookup(self, name: str | None) -> str | None:
        return name if name is None or name in self.present else self._by_key.get(name_key(name))

    def _require(self, name: str) -> str:
        if found := self._lookup(name):
            return found
        raise InputError(f"{self.source}: {unknown('column', name, self.present)}")

    def _usual_pair(self, text: tuple[str, ...]) -> tuple[tuple[str, ...], str | None]:
        for names in PAIR_NAMES:
            first, second = map(self._lookup, names)
            if first and second and text in ((), (first,)):
                return (first,), second
        return text, None

    def _choose(
        self, role: str, usual: frozenset[str], suits: Callable[[str], bool], taken: set[str | None]
    ) -> str:
        free = [column for column in self.present if column not in taken]
        named = [column for column in free if name_key(column) == role]
        named = named or [column for column in free if name_key(column) in usual]
        # A name such as `comment` is weaker evidence, and yields to a column that looks the part.
        if len(named) == 1 and (name_key(named[0]) == role or not any(map(suits, free))):
            return named[0]
        candidates = [c for c in named if suits(c)] or [c for c in free if suits(c)]
        if any(self._is_data(column) for column in candidates) or (
            not named and len(self.present) == 1
        ):
            raise InputError(
                f"{self.source} may lack a header: its first row is {listing(self.present, 4)}. "
                f"Add a first line such as text,label. If it is the header, use --{role}-column."
                if role == "text" or len(self.present) > 1
                else f"{self.source} has no labels: its only column is {listing(self.present)}."
            )
        if len(candidates) != 1:
            raise InputError(
                f"{self.source}: which column holds the {role}? Name it with --{role}-column. "
                f"The columns are {listing(self.present)}."
            )
        return candidates[0]

    @cached_property
    def _sample(self) -> Sequence[Mapping[str, Any]]:
        return self.take_sample()

    def _values(self, column: str) -> list[str]:
        return [str(cell) for cell in self.cells(column)]

    def is_prose(self, column: str) -> bool:
        values = self._values(column)
        if not values or (len(values) >= 20 and self.is_categorical(column, most=0.05)):
            return False
        # Scripts without spaces have about two letters to a word.
        words = (len(re.findall(r"[\u0e00-\u9fff]{1,2}|[^\W\d_]{2,}\S*", v[:500])) for v in values)
        return fmean(words) >= 2.5

    def is_categorical(self, column: str, most: float = 0.5) -> bool:
        values = self._values(column)
        return 2 <= len(set(values)) <= most * len(values)

    def _is_data(self, column: str) -> bool:
        """Whether a column's name looks like one of its values."""
        return len(column.split()) > 3 or len(column) > 40 or column in self._values(column)

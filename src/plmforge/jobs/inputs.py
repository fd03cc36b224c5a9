"""What the jobs share: their input, with progress shown as it is read."""

from collections.abc import Iterable, Iterator, Sequence

from plmforge.support.console import progress
from plmforge.support.errors import InputError
from plmforge.text.tables import Data

Names = str | Sequence[str] | None


def as_names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def choose_input(data: Data, text: Names, text_pair: Names) -> Data:
    """The table, or the texts that were typed in its place."""
    if (data is None) == (text is None) or (text_pair is not None and text is None):
        raise InputError("Give either a file of texts (- for standard input), or --text.")
    if text is None:
        return data
    firsts, seconds = list(as_names(text)), list(as_names(text_pair))
    if seconds and len(seconds) != len(firsts):
        raise InputError("Give one --text-pair for each --text.")
    return list(zip(firsts, seconds, strict=True)) if seconds else firsts


def counted[Item](items: Iterable[Item], total: int, title: str) -> Iterator[Item]:
    with progress(title) as show:
        for done, item in enumerate(items, start=1):
            yield item
            if done % 256 == 0:
                show(done / total)

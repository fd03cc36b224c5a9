"""CoNLL: a word and its tag on each line, and a blank line after each sentence."""

from collections.abc import Iterator
from itertools import chain, islice

from plmforge.support.errors import InputError
from plmforge.text.columns import name_key
from plmforge.text.readers.source import Row, Source
from plmforge.text.tags import TAG, Tag, character_spans, parse_tag

SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".bioes")
WORD_HEADINGS = {"word", "words", "token", "tokens", "text", "form"}
SAMPLE_LINES = 500


def _fields(line: str) -> list[str]:
    return [f.strip() for f in line.strip().split("\t")] if "\t" in line.strip() else line.split()


def is_conll(source: Source) -> bool:
    if source.suffix in SUFFIXES:
        return True
    lines = [_fields(line[:500]) for line in islice(source.lines(), SAMPLE_LINES) if line.strip()]
    tags = [f[-1].upper() for f in lines if len(f) > 1 and " " not in f[0] and TAG.fullmatch(f[-1])]
    words = sum(fields[0][:1] != "#" for fields in lines[1:])
    return len(tags) >= 0.9 * words and 0 < 0.3 * len(tags) <= tags.count("O")


def read_conll(source: Source) -> Iterator[tuple[int, Row]]:
    """The word is the first field, or follows a running number. The tag is the last."""
    sentence: list[tuple[list[str], Tag]] = []
    first = 0
    for number, line in enumerate(chain(source.lines(), [""]), start=1):
        fields = _fields(line)
        if not fields or fields[0] == "-DOCSTART-":
            if sentence:
                yield first, _row(*zip(*sentence, strict=True))
            sentence = []
            continue
        tagged = len(fields) > 1 and TAG.fullmatch(fields[-1])
        is_comment = fields[0][:1] == "#" and "\t" not in line and not sentence
        is_header = not first and WORD_HEADINGS & set(map(name_key, fields[:2]))
        if not tagged and (is_comment or is_header):
            continue
        try:
            if len(fields) < 2:
                raise ValueError(f"{fields[0]!r:.40} needs both a word and a tag")
            first = first if sentence else number
            sentence.append((fields[:-1], parse_tag(fields[-1])))
        except ValueError as error:
            raise InputError(f"{source.name}, line {number}: {error}.") from None


def _row(lines: tuple[list[str], ...], tags: tuple[Tag, ...]) -> Row:
    numbered = all(f[1:] and f[0] == str(n) for n, f in enumerate(lines, start=1))
    words = [fields[numbered and len(lines) > 1] for fields in lines]
    spans = character_spans(words, tags)
    entities = [{"start": start, "end": end, "label": name} for start, end, name in spans]
    return {"text": " ".join(words), "entities": entities}

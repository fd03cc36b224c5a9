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
    """A table of texts has spaces in a field, and classes have no prefix."""
    if source.suffix in SUFFIXES:
        return True
    lines = [line[:500] for line in islice(source.lines(), SAMPLE_LINES)]
    rows = [fields for line in lines if (fields := _fields(line)) and fields[0][:1] != "#"]
    tags = [f[-1].upper() for f in rows if f[1:] and " " not in "".join(f) and TAG.fullmatch(f[-1])]
    marked = any(tag[1:] for tag in tags) or not all(map(str.strip, lines))
    return marked and len(tags) >= 0.9 * (len(rows) - 1) and 0 < 0.3 * len(tags) <= tags.count("O")


def _lines(source: Source) -> Iterator[tuple[int, list[str]]]:
    """Each line's fields, without comments. A blank line, and the end, have none."""
    inside = False
    for number, line in enumerate(chain(source.lines(), [""]), start=1):
        fields = [] if line.startswith("-DOCSTART-") else _fields(line)
        untagged = not (fields[1:] and TAG.fullmatch(fields[-1]))
        if not (line[:1] == "#" and not inside and ("=" in line or untagged) and "\t" not in line):
            inside = bool(fields)
            yield number, fields


def read_conll(source: Source) -> Iterator[tuple[int, Row]]:
    """The word is under its heading, or else the first field that is no running number."""
    sample = [fields for _, fields in islice(_lines(source), SAMPLE_LINES) if fields]
    heading = (
        [name_key(f) for f in sample[0]] if sample and not TAG.fullmatch(sample[0][-1]) else []
    )
    named = [place for place, name in enumerate(heading) if name in WORD_HEADINGS]
    numbered = all(fields[2:] and fields[0].isdigit() for fields in sample)
    place, skips_heading = named[0] if named else int(numbered), bool(named)
    words, tags, first, group = list[str](), list[Tag](), 0, ""
    for number, fields in _lines(source):
        if fields and skips_heading:
            skips_heading = False
            continue
        # Without blank lines, a column of sentence numbers parts the sentences.
        moved_on = fields and place and heading[:1] and "sent" in heading[0] and fields[0] != group
        if words and (moved_on or not fields):
            spans = character_spans(words, tags)
            entities = [{"start": a, "end": b, "label": name} for a, b, name in spans]
            yield first, {"text": " ".join(words), "entities": entities}
            words, tags = [], []
        if not fields:
            continue
        try:
            if len(fields) < place + 2:
                raise ValueError(f"{fields[-1]!r:.40} needs both a word and a tag")
            first, group = first if words else number, fields[0]
            words.append(fields[place])
            tags.append(parse_tag(fields[-1]))
        except ValueError as error:
            raise InputError(f"{source.name}, line {number}: {error}.") from None

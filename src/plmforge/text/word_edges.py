"""Which tokens begin a word, worked out from the vocabulary alone."""

import json
import re
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plmforge.text.tokenizer import Tokenizer

Flags = NDArray[np.bool_]

SPACES = ("▁", "Ġ", " ")
# In scripts without spaces each token counts as a word. The second form is their first byte.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
UNSPACED_BYTES = re.compile("[ã-é]|à[¸-»]")


@dataclass(frozen=True)
class WordEdges:
    opens: Flags
    closes: Flags
    special: Flags
    marked: bool
    """Whether the vocabulary shows where spaces were."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> WordEdges:
        content = json.loads(tokenizer.to_json())
        model, by_bytes = content["model"], "ByteLevel" in json.dumps(content["pre_tokenizer"])
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        opens, closes, special = np.zeros((3, tokenizer.size), bool)
        for index in range(tokenizer.size):
            name, text = tokenizer.name(index), tokenizer.decode([index]).strip()
            spaced = not name.startswith(prefix) if prefix else name[:1] in SPACES
            unspaced = UNSPACED_BYTES.match(name) if by_bytes else UNSPACED.match(name)
            marks = not (prefix or suffix)  # Those two kinds of vocabulary split at punctuation.
            opens[index] = spaced or bool(unspaced) or (marks and _is_punctuation(text[:1]))
            closes[index] = (
                name.endswith(suffix) if suffix else marks and _is_punctuation(text[-1:])
            )
        special[[token["id"] for token in content["added_tokens"] if token["special"]]] = True
        names = map(tokenizer.name, range(tokenizer.size))
        marked = bool(prefix or suffix) or any(name[:1] in SPACES for name in names)
        return cls(opens | special, closes | special, special, marked)

    def starts(self, ids: NDArray[np.int64]) -> Flags:
        return np.asarray(self.opens[ids] | np.r_[True, self.closes[ids[:-1]]])


def _is_punctuation(character: str) -> bool:
    """Part of a character decodes to U+FFFD, and is not."""
    return character not in ("", "\ufffd") and unicodedata.category(character)[0] in "PS"

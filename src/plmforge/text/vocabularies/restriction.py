"""Removes the tokens that a text has least use for, and leaves every text readable."""

import json
from typing import Any

import numpy as np
import tokenizers

from plmforge.support.errors import InputError
from plmforge.text.tokenizer import SubwordTokenizer, Tokenizer
from plmforge.text.windows import Ints


def restrict_vocabulary(tokenizer: Tokenizer, used: Ints, size: int) -> tuple[Tokenizer, Ints]:
    """The smaller tokenizer, and the old id of each of its tokens.

    Special tokens and single characters always stay. Then come the commonest of `used`, and then
    the lowest ids, which most vocabularies give to common words. These get at least half of
    `size`.
    """
    content = json.loads(tokenizer.to_json())
    model = content["model"]
    if model["type"] not in ("WordPiece", "BPE", "Unigram"):
        raise InputError(f"A vocabulary of type {model['type']} cannot be made smaller.")
    names = [tokenizer.name(index) for index in range(tokenizer.size)]
    prefix = model.get("continuing_subword_prefix") or ""
    kept = {token["content"] for token in content["added_tokens"]} | {model.get("unk_token")}
    suffix = model.get("end_of_word_suffix") or ""
    kept |= {
        n
        for n in names
        if len(n.removeprefix(prefix).removesuffix(suffix)) == 1 or n.startswith("<0x")
    }
    kept.intersection_update(names)
    size = max(size, len(kept) + size // 2)  # A vocabulary may have thousands of characters.
    made_from: dict[str, list[str]] = {}
    for left, right in model.get("merges", ()):
        made_from.setdefault(left + right.removeprefix(prefix), []).extend((left, right))
    counts = np.bincount(used, minlength=len(names))[: len(names)]
    for index in np.argsort(-counts, kind="stable").tolist():
        if len(kept) >= size:
            break
        wanted = [] if names[index].startswith("[unused") else [names[index]]
        while wanted:  # A merged token needs its parts.
            if (name := wanted.pop()) not in kept:
                kept.add(name)
                wanted += made_from.get(name, ())
    old = [index for index, name in enumerate(names) if name in kept]
    _renumber(content, {index: new for new, index in enumerate(old)}, prefix)
    return SubwordTokenizer(tokenizers.Tokenizer.from_str(json.dumps(content))), np.array(old)


def _renumber(content: dict[str, Any], ids: dict[int, int], prefix: str) -> None:
    model = content["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [piece for index, piece in enumerate(model["vocab"]) if index in ids]
        model["unk_id"] = ids.get(model["unk_id"])
    else:
        model["vocab"] = known = {name: ids[i] for name, i in model["vocab"].items() if i in ids}
    if "merges" in model:
        model["merges"] = [
            [a, b] for a, b in model["merges"] if {a, b, a + b.removeprefix(prefix)} <= known.keys()
        ]
    for token in content["added_tokens"]:
        token["id"] = ids[token["id"]]
    processor = content["post_processor"]
    for step in processor.get("processors", [processor]):
        for token in step.get("special_tokens", {}).values():
            token["ids"] = [ids[index] for index in token["ids"]]
        for role in {"cls", "sep"} & step.keys():
            step[role][1] = ids[step[role][1]]

"""`evaluate` for a masked-word model: its loss on any text."""

from typing import Any

import numpy as np

from plmforge.inference.model import Model
from plmforge.jobs.corpus import check_unknown
from plmforge.jobs.inputs import Names, as_names
from plmforge.jobs.starting_model import CONTINUED_LENGTH
from plmforge.objectives.config import ObjectiveConfig
from plmforge.objectives.sequences import Assembler
from plmforge.objectives.step import Setting
from plmforge.objectives.stream import HeldOut, spread_picks
from plmforge.objectives.trainee import Trainee
from plmforge.support.console import note
from plmforge.text.corpus.documents import Reading
from plmforge.text.corpus.shards import prepare
from plmforge.text.corpus.sources import find_corpora
from plmforge.text.corpus.windows import cut
from plmforge.text.tables import Data

MOST_TOKENS = 200_000


def score_corpus(model: Model, data: Data, text_column: Names) -> tuple[dict[str, Any], float]:
    """With the standard error. Models with one vocabulary and length get the very same masks."""
    checkpoint, config, corpora = model.bundle.described, model.config, find_corpora(data)
    length = min(config.window, config.max_length or CONTINUED_LENGTH)
    assemble, picks = Assembler(checkpoint.tokenizer, length, None), []
    shards = prepare(corpora, checkpoint.tokenizer, Reading(text_column=as_names(text_column)))
    for corpus, shard in zip(corpora, shards, strict=True):
        check_unknown(shard, checkpoint.tokenizer, most=1)
        spans, _ = cut(shard, assemble.room, whole_sentences=True, held_out=[])
        room = MOST_TOKENS * corpus.share
        picks += spread_picks(spans, spans, room)
        if spans.tokens > room:
            note(f"{corpus.name} is scored on an even sample of {room:,.0f} tokens.")
    objective, ordinary = ObjectiveConfig(), np.flatnonzero(~assemble.edges.special)
    setting = Setting(
        objective, Trainee(model.on_torch.network, objective), checkpoint.mask_id, ordinary
    )
    held_out = HeldOut(setting, assemble, picks, model.on_torch.hardware.pass_tokens)
    score, _ = held_out()
    result = {"task": "masked_words", "count": held_out.tokens, "metrics": {"loss": score.loss}}
    return result, score.noise

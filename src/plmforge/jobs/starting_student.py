"""Another encoder for a student to start from, in place of its teacher's own layers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from plmforge.checkpoints.folder import read_checkpoint
from plmforge.checkpoints.model import Checkpoint
from plmforge.compression import shapes
from plmforge.recipes.base_models import ENGLISH, ENGLISH_TOKENS, ENGLISH_WORK
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError
from plmforge.text.windows import Text

# A small published model is the better start if the teacher does this many times its work.
LARGE = 4
SAMPLE_TEXTS = 200


def published_student(teacher: Checkpoint, texts: Sequence[Text]) -> Checkpoint | None:
    """A small pre-trained model beats a large one cut to its size (Turc et al. 2019)."""
    large = shapes.work(teacher.config.network) >= LARGE * ENGLISH_WORK
    if not (large and teacher.tokenizer.size == ENGLISH_TOKENS):
        return None
    note(f"The student starts from {ENGLISH}. --set pretrained=false cuts it from the model.")
    try:
        return fitted_student(read_checkpoint(ENGLISH), teacher, texts)
    except InputError as error:
        warn(f"{error} The student is cut from the model instead.")
        return None


def fitted_student(start: Checkpoint, teacher: Checkpoint, texts: Sequence[Text]) -> Checkpoint:
    """`start` with the teacher's tokenizer and task, and a head of zeros."""
    config, network = teacher.config, start.config.network
    student = replace(start, config=config.but(family=start.config.family, network=network))
    sample = texts[:: 1 + len(texts) // SAMPLE_TEXTS]
    ours, theirs = student.tokenize(sample), teacher.tokenize(sample)
    if not (
        np.array_equal(ours.ids, theirs.ids)
        and np.array_equal(ours.segments, theirs.segments)
        and start.tokenizer.size == teacher.tokenizer.size
        and network.encoder.max_tokens >= config.window
        and network.encoder.is_plain
    ):
        raise InputError(
            f"{start.name} cannot be the student: it needs the model's vocabulary, whole "
            f"attention layers, and room for {config.window} tokens."
        )
    outputs = config.network.head.outputs if config.network.head else 0
    weights = start.weights | {
        "head.output.weight": torch.zeros(outputs, network.encoder.width),
        "head.output.bias": torch.zeros(outputs),
    }
    student = replace(student, tokenizer=teacher.tokenizer)
    return shapes.with_network(student, shapes.with_new_head(network, config.network), weights)

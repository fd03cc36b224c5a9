"""The task for each kind of model."""

from plmforge.checkpoints.model import Checkpoint, TaskConfig
from plmforge.tasks.classification import Classification
from plmforge.tasks.embedding import Retrieval, Similarity
from plmforge.tasks.extraction import Extraction
from plmforge.tasks.multilabel import Multilabel
from plmforge.tasks.reading import Reading
from plmforge.tasks.scoring import Choice, Regression, Reranking
from plmforge.tasks.tagging import Tagging
from plmforge.tasks.task import Task
from plmforge.text.examples import Examples

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "ner": Tagging,
    "qa": Reading,
    "choice": Choice,
    "embedding": Similarity,
    "rerank": Reranking,
}


def task_for(config: TaskConfig, model: Checkpoint, examples: Examples | None = None) -> Task:
    """The `examples` that it is to learn from, or be judged on, may decide its form."""
    if config.kind == "extract":
        first, *_, last = (i for piece in model.tokenizer.template(1) for i in piece.ids or ())
        return Extraction(config, (model.tokenizer.name(first), model.tokenizer.name(last)))
    if examples and config.kind == "embedding" and is_search(examples):
        return Retrieval(config)
    if examples and config.kind == "rerank":
        return Reranking(config, max(examples.labels) or 1)
    return TASKS[config.kind](config)


def is_search(examples: Examples) -> bool:
    """Whether pairs are matches to find, and not degrees of likeness."""
    return bool(examples.documents) or not examples.columns.label or len({*examples.labels}) == 1

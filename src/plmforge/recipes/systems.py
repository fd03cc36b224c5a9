"""The published systems that plmforge covers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    name: str
    levels: tuple[str, ...]
    command: str


def _loads(name: str, checkpoint: str) -> System:
    return System(name, ("loads",), f"plmforge train data.csv --model {checkpoint} --out model")


SYSTEMS = (
    _loads("bert", "google-bert/bert-base-uncased"),
    _loads("mbert", "google-bert/bert-base-multilingual-cased"),
    _loads("roberta", "FacebookAI/roberta-base"),
    _loads("xlm-r", "FacebookAI/xlm-roberta-base"),
    _loads("distilbert", "distilbert/distilbert-base-uncased"),
    _loads("minilm", "sentence-transformers/all-MiniLM-L6-v2"),
    _loads("albert", "albert/albert-base-v2"),
    _loads("electra", "google/electra-small-discriminator"),
)

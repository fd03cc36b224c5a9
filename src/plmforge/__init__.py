"""plmforge: from text and labels to a small, fast, accurate model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from plmforge.support.errors import InputError

if TYPE_CHECKING:
    from plmforge.jobs.compress import compress
    from plmforge.jobs.demo import demo
    from plmforge.jobs.embed import embed
    from plmforge.jobs.evaluate import evaluate
    from plmforge.jobs.export import export
    from plmforge.jobs.generate import generate
    from plmforge.jobs.load import load
    from plmforge.jobs.predict import predict
    from plmforge.jobs.pretrain import pretrain
    from plmforge.jobs.run import run
    from plmforge.jobs.serve import serve
    from plmforge.jobs.systems import systems
    from plmforge.jobs.train import train
    from plmforge.jobs.vocab import vocab

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "compress",
    "demo",
    "embed",
    "evaluate",
    "export",
    "generate",
    "load",
    "predict",
    "pretrain",
    "run",
    "serve",
    "systems",
    "train",
    "vocab",
]


def __getattr__(name: str) -> Any:
    # A job is imported on first use, so that `--help` never waits for torch.
    if name not in __all__:
        raise AttributeError(f"module 'plmforge' has no attribute {name!r}")
    return getattr(import_module(f"plmforge.jobs.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

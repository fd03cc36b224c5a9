"""HTML templates, which share one style and escape all that they are given."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def templates(package: str) -> Environment:
    return Environment(
        loader=ChoiceLoader([PackageLoader(name, ".") for name in (package, "plmforge.support")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )

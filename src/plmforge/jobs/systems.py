"""`systems`: the catalogue."""

from typing import Any

from plmforge.recipes.systems import SYSTEMS


def systems() -> list[dict[str, Any]]:
    """`{"name", "levels", "command"}` for each published system that works today."""
    return [{"name": s.name, "levels": list(s.levels), "command": s.command} for s in SYSTEMS]

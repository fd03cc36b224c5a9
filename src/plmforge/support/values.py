"""Typed, immutable, serialisable values: configs and settings."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from plmforge.support.errors import InputError, unknown


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, fields: Mapping[str, Any], source: object) -> Self:
        """Validate what a user wrote. `source` opens the message if it is wrong."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                raise InputError(f"{source}: {unknown('key', key, cls.model_fields)}") from None
            found = f"{key} is {first['input']!r:.60}. " if key else ""
            raise InputError(f"{source}: {found}{first['msg']}.") from None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

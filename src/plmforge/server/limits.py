"""How much a server takes."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from plmforge.server.errors import Refusal
from plmforge.support.values import Value
from plmforge.text.windows import Text

# One text is never split between batches, so a longer one would hold up every other client.
LONGEST_TEXT = 100_000
# The queue holds this many bodies of the largest size.
QUEUED_BODIES = 16
BODY_SECONDS = 30.0
# What a text costs, however short it is.
CHARACTERS_A_TEXT = 16


class Limits(Value):
    max_queue: Annotated[int, Field(ge=1)] = 512
    max_batch: Annotated[int, Field(ge=1)] = 1024
    max_body: Annotated[int, Field(ge=1)] = 2_000_000

    def check_count(self, count: int) -> None:
        if not count:
            raise Refusal(400, "The request has no input.")
        if count > self.max_batch:
            raise Refusal(
                413,
                f"The request has {count:,} inputs, over the limit of {self.max_batch:,}. "
                "Split it, or serve with a larger --max-batch.",
            )

    def check_size(self, characters: int) -> None:
        """A short body can stand for much text, as when a query is paired with each document."""
        if characters > 2 * self.max_body:
            raise Refusal(
                413,
                f"The model would read {characters:,} characters, over the limit of "
                f"{2 * self.max_body:,}. Split the request, or serve with a larger --max-body.",
            )


def characters(text: Text) -> int:
    """A context and a question are read again with each choice."""
    shared = sum(map(len, text[:2]))
    return sum(shared + len(choice) + CHARACTERS_A_TEXT for choice in text[2:]) or shared


def check_lengths(texts: Sequence[Text]) -> None:
    for index, text in enumerate(texts):
        if (size := characters(text)) > LONGEST_TEXT:
            raise Refusal(
                413,
                f"Input {index} has {size:,} characters, over the limit of {LONGEST_TEXT:,}. "
                "Split it, or set truncate.",
            )

"""The command that serves a model."""

from typing import Annotated

from typer import Option

import plmforge
from plmforge.cli import options as shared


def serve(
    model: shared.Model,
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but the loopback needs an API key.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", help="By default, $PLMFORGE_API_KEY, which ps cannot show."),
    ] = None,
    max_queue: Annotated[
        int | None, Option(metavar="N", help="Requests in hand. By default, 512.")
    ] = None,
    max_batch: Annotated[
        int | None, Option(metavar="N", help="Inputs in a request. By default, 1024.")
    ] = None,
    max_body: Annotated[
        int | None, Option(metavar="BYTES", help="Of a request. By default, 2000000.")
    ] = None,
    max_length: shared.MaxLength = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Answer over HTTP, with a page to try the model."""
    plmforge.serve(**locals())

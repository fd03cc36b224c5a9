"""`serve`: a model over HTTP."""

import os
import socket
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from plmforge.jobs.load import load
from plmforge.server.app import create_app
from plmforge.server.limits import Limits
from plmforge.server.service import Service
from plmforge.support.atomic import PathLike
from plmforge.support.console import note, quiet
from plmforge.support.errors import InputError
from plmforge.support.overrides import given_settings

KEY_VARIABLE = "PLMFORGE_API_KEY"
# Longer than the minute for which load balancers keep an idle connection.
IDLE_SECONDS = 75
# A client that stops reading must not hold its answer, or a shutdown, for ever.
UNREAD_SECONDS, SHUTDOWN_SECONDS = 60, 600


def serve(
    model: PathLike,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_key: str | None = None,
    max_queue: int | None = None,
    max_batch: int | None = None,
    max_body: int | None = None,
    max_length: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> None:
    """Answer until Ctrl-C or SIGTERM, and then finish the requests in hand.

    Any `host` but this machine's loopback needs `api_key`, or `PLMFORGE_API_KEY`.
    """
    given = given_settings(None, max_queue=max_queue, max_batch=max_batch, max_body=max_body)
    limits, key = Limits.parse(given, "Settings"), _key(api_key)
    with _bound(host, port, has_key=bool(key)) as listener:
        loaded = load(
            model, max_length=max_length, device=device, precision=precision, threads=threads
        )
        with closing(Service(loaded, _name(model), limits)) as service:
            config = uvicorn.Config(
                create_app(service, key),
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                ws="none",
                lifespan="off",
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=SHUTDOWN_SECONDS,
            )
            listener.listen(config.backlog)
            address, port = listener.getsockname()[:2]
            shown = f"[{address}]" if ":" in address else address
            note(f"Serving {service.name} at http://{shown}:{port}. Ctrl-C stops it.")
            with quiet(), suppress(KeyboardInterrupt):  # Notes about input may quote it.
                uvicorn.Server(config).run([listener])


def _key(given: str | None) -> str | None:
    key = (os.environ.get(KEY_VARIABLE, "") if given is None else given).strip()
    if given is not None and not key:
        raise InputError("--api-key is empty.")
    if not (key.isascii() and key.isprintable()):
        raise InputError("The API key must be printable ASCII, since it travels in a header.")
    return key or None


def _name(model: PathLike) -> str:
    """A folder's path would tell clients about the machine."""
    path = Path(model).expanduser()
    is_folder = path.exists() or Path(str(path).rpartition("#")[0] or path).exists()
    return (path.resolve().name if is_folder else str(model)).encode(errors="replace").decode()


def _bound(host: str, port: int, *, has_key: bool) -> socket.socket:
    """The port is taken before the model loads, so that a refusal comes at once."""
    if not 0 <= port < 2**16:
        raise InputError(f"--port is {port}. Give a number up to 65535, or 0 for any free one.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])
        if not (has_key or ip_address(address[0]).is_loopback):
            raise InputError(
                f"--host {host} lets other machines connect, so it needs an API key. Set "
                f"{KEY_VARIABLE}, or pass --api-key."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen at {host}:{port}: {error}. Try another --port or --host."
        ) from None
    return listener

"""Real servers on the loopback."""

import re
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager

import httpx
import uvicorn

import plmforge
from plmforge.server.app import create_app
from plmforge.server.limits import Limits
from plmforge.server.service import Service
from tests.helpers import command


@contextmanager
def serving(folder, key=None, **limits):
    """In a thread. The client has the `service` and the `url`."""
    service = Service(plmforge.load(folder, device="cpu"), "model", Limits(**limits))
    config = uvicorn.Config(
        create_app(service, key), log_level="critical", lifespan="off", ws="none"
    )
    with closing(service), socket.create_server(("127.0.0.1", 0)) as listener:
        server, url = uvicorn.Server(config), f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.service, client.address = service, url
                yield client
        finally:
            server.should_exit = True
            thread.join(20)


@contextmanager
def process_serving(*arguments, **options):
    process = subprocess.Popen(
        command("serve", *arguments, "--port", 0),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    with process:
        try:
            yield process, re.search(r"http://[\d.]+:\d+", process.stdout.readline())[0]
        finally:
            process.kill()


def answer(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def raw_request(client, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    connection.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + body)
    return connection

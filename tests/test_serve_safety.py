"""Who may call, how much is taken, and how it ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import plmforge
from plmforge.inference.model import Model
from plmforge.server import limits
from tests.generators import save_generator
from tests.servers import answer, metric, process_serving, raw_request, serving, wait_until


@pytest.fixture
def gate(monkeypatch):
    """While it is closed, the model waits. It keeps each batch."""
    gate, real = threading.Event(), Model.answer
    gate.batches = []
    gate.set()

    def held(model, inputs):
        gate.batches.append([text for (text,) in inputs])
        assert gate.wait(30)
        if ("private words",) in inputs:
            raise RuntimeError(str(inputs))
        return real(model, inputs)

    monkeypatch.setattr(Model, "answer", held)
    yield gate
    gate.set()


def hold_up(client, pool, gate, texts):
    """One request is in the model, and the others wait."""
    gate.clear()
    gate.batches.clear()
    sent = [pool.submit(client.post, "/predict", json={"inputs": "first"})]
    wait_until(lambda: gate.batches)
    sent += [pool.submit(client.post, "/predict", json={"inputs": text}) for text in texts]
    wait_until(lambda: len(client.service._batcher._waiting) == len(texts))
    return sent


def test_without_a_key_only_this_machine_may_call(classifier):
    with serving(classifier) as client:
        for host in "localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000":
            assert client.get("/info", headers={"Host": host}).status_code == 200
        for host in (
            "example.test",
            "localhost.example.test",
            "127.0.0.1.example.test",
            "a@localhost",
            "",
        ):
            assert client.get("/info", headers={"Host": host}).status_code == 403
        for origin, status in (client.address, 200), ("http://example.test", 403), ("null", 403):
            sent = client.post("/predict", json={"inputs": "a"}, headers={"Origin": origin})
            assert sent.status_code == status


def test_with_a_key_every_route_but_two_needs_it(classifier):
    with serving(classifier, key="s3cret") as client:
        for route in (
            "/info",
            "/metrics",
            "/v1/models",
            "/openapi.json",
            "/predict",
            "/health/../info",
        ):
            for given in "", "Bearer", "Bearer s3cre", "s3cret", "Basic s3cret":
                assert client.get(route, headers={"Authorization": given}).status_code == 401
        assert [client.get(route).status_code for route in ("/", "/health")] == [200, 200]
        assert "food" not in client.get("/").text
        client.headers.update({"Authorization": "bearer s3cret", "Host": "models.example.test"})
        assert answer(client, "/predict", inputs="soup bread")[0]["label"] == "food"


def test_another_address_is_refused_without_a_key(monkeypatch):
    monkeypatch.setenv("PLMFORGE_API_KEY", " ")
    for host in "0.0.0.0", "::", "0":
        with pytest.raises(plmforge.InputError, match="needs an API key"):
            plmforge.serve("never-opened", host=host)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(plmforge.InputError, match="--port"),
    ):
        plmforge.serve("never-opened", port=taken.getsockname()[1])


def test_bodies_are_limited_in_size_and_time(classifier, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.2)
    with serving(classifier, max_body=100) as client:
        assert client.post("/predict", json={"inputs": "a" * 100}).status_code == 413
        assert client.post("/predict", content=iter([b" " * 60] * 3)).status_code == 413
        for length, status in (10**12, b"413"), (50, b"408"):
            with raw_request(
                client, f"POST /predict HTTP/1.1\r\nContent-Length: {length}"
            ) as waiting:
                assert waiting.recv(12)[9:] == status
        assert metric(client, "plmforge_queue") == 0


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses(classifier, gate):
    texts = ["soup bread", "goal match", "hotel ticket"]
    with serving(classifier, max_queue=4) as client, ThreadPoolExecutor(4) as pool:
        sent = hold_up(client, pool, gate, texts)
        refused = client.post("/predict", json={"inputs": "a"})
        assert (refused.status_code, refused.json()["error_type"]) == (429, "Overloaded")
        assert client.get("/health").status_code == 200
        gate.set()
        assert [each.result().json()[0]["label"] for each in sent[1:]] == [
            "food",
            "sport",
            "travel",
        ]
        assert sorted(gate.batches[1]) == sorted(texts)


def test_a_long_request_does_not_keep_a_short_one_waiting(classifier, gate):
    with serving(classifier) as client, ThreadPoolExecutor(3) as pool:
        sent = hold_up(
            client, pool, gate, [[["goal match " * 9]] * 999 + [["soup bread"]], "hotel"]
        )
        gate.set()
        assert [labels[0]["label"] for labels in sent[1].result().json()] == ["sport"] * 999 + [
            "food"
        ]
        assert "hotel" in gate.batches[1]
        assert len(gate.batches[1]) < 100


def test_the_work_of_a_client_that_left_is_dropped(classifier, gate):
    with serving(classifier) as client, ThreadPoolExecutor(1) as pool:
        hold_up(client, pool, gate, [])
        with raw_request(
            client, "POST /predict HTTP/1.1\r\nContent-Length: 18", b'{"inputs": "gone"}'
        ):
            wait_until(lambda: client.service._batcher._waiting)
        wait_until(lambda: metric(client, "plmforge_queue") == 1)
        gate.set()
        answer(client, "/predict", inputs="last")
        assert gate.batches == [["first"], ["last"]]


def test_a_fault_fails_one_request_and_its_text_is_not_logged(classifier, gate, capsys):
    with serving(classifier) as client, ThreadPoolExecutor(3) as pool:
        sent = hold_up(client, pool, gate, ["private words", "soup"])
        gate.set()
        assert [each.result().status_code for each in sent] == [200, 500, 200]
    logged = capsys.readouterr().err
    assert "RuntimeError" in logged
    assert "private words" not in logged + sent[1].result().text


def test_sigterm_finishes_accepted_work_and_nothing_is_logged(classifier):
    body = {"inputs": [["private soup bread " * 40]] * 1000, "top_k": 1}
    environment, headers = os.environ | {"PLMFORGE_API_KEY": "k"}, {"Authorization": "Bearer k"}
    with (
        process_serving(classifier, env=environment) as (process, url),
        httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        assert httpx.get(f"{url}/info", trust_env=False).status_code == 401
        assert client.get("/info?private").json()["model_id"] == "model"
        assert client.post("/predict", content=b"private").status_code == 400
        if sys.platform == "linux":
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
        sent = [pool.submit(client.post, "/predict", json=body) for _ in range(3)]
        wait_until(lambda: metric(client, "plmforge_queue") == 3)
        process.send_signal(signal.SIGTERM)
        assert [len(each.result().json()) for each in sent] == [1000] * 3
        assert (process.wait(30), process.stdout.read()) == (0, "")


@pytest.mark.parametrize("kind", ["classifier", "generator"])
def test_schemathesis_finds_no_server_error(classifier, tmp_path, kind):
    save_generator(tmp_path / "generator", "gpt2")
    with serving(classifier if kind == "classifier" else "generator") as client:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{client.address}/openapi.json",
        ]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "0"]
        command += ["--max-examples", "25", "--phases", "examples,fuzzing"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout
        assert metric(client, 'plmforge_requests_total{route="/embed",status="200"}') > 0

"""Servers on the loopback, driven by wrk, by many careless clients, and by Schemathesis."""

import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.request import urlopen

import psutil

import plmforge
from benchmarks.harness import Result
from benchmarks.sets import read_split

HOST = "127.0.0.1"
# wrk's own percentiles leave out requests that time out, so its limit is far away.
SCRIPT = """
local requests, at = {}, 0
function init(args)
  for body in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request() at = at % #requests + 1; return requests[at] end
function done(all, waits)
  local e = all.errors
  print(string.format('{"per_second": %f, "p50_ms": %f, "p99_ms": %f, "failed": %d}',
    1e6 * all.requests / all.duration, waits:percentile(50) / 1e3, waits:percentile(99) / 1e3,
    e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@contextmanager
def _running(*command, **environment):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [sys.executable, "-m", *map(str, command), "--port", str(port)]
    with subprocess.Popen(arguments, env=os.environ | environment) as process:
        try:
            for _ in range(600):
                with suppress(OSError), urlopen(f"http://{HOST}:{port}/health"):
                    break
                time.sleep(0.2)
            yield port, process
        finally:
            process.terminate()


def _wrk(port: int, route: str, bodies: list[dict], clients: int, seconds: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "post.lua")).write_text(SCRIPT)
        (lines := Path(folder, "bodies")).write_text("\n".join(map(json.dumps, bodies)))
        options = ["-t1", f"-c{clients}", f"-d{seconds:.0f}s", "--timeout", "60s", "-s", script]
        output = subprocess.check_output(
            ["wrk", *options, f"http://{HOST}:{port}{route}", "--", lines]
        )
    found = json.loads(output.splitlines()[-1])
    if found["failed"]:
        raise SystemExit(f"{found['failed']} requests failed")
    return found


def texts_for(data: str, model: str, tokens: int | None) -> list[str]:
    """Banking77's test texts, or the openings of film reviews with exactly so many tokens."""
    if not tokens:
        texts = [row["text"] for row in read_split(Path(data, "banking77"), "test")]
        return random.Random(0).sample(texts, 1000)
    reviews = [row["text"] for row in read_split(Path(data, "polarity"), "test")[:150]]
    places = plmforge.load(model).bundle.described.tokenizer.locate(reviews)[1]
    pairs = zip(reviews, places, strict=True)
    return [text[: own[tokens - 3][1]] for text, own in pairs if len(own) >= tokens]


def _driven(port: int, route: str, texts: list[str], seconds: float) -> Result:
    bodies = [{"inputs": text} for text in texts]
    _wrk(port, route, bodies, 32, 1)
    time.sleep(1)  # The peer answers even those clients that have left.
    alone = _wrk(port, route, bodies, 1, seconds / 2)
    return {"alone": alone, "many": _wrk(port, route, bodies, 32, seconds)}


def ours(data: str, model: str, tokens: int | None, seconds: float, precision: str) -> Result:
    texts, loaded = texts_for(data, model, tokens), plmforge.load(model, precision=precision)

    def timed(work, *arguments) -> float:
        began = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - began

    def post(text: str) -> None:
        connection.request("POST", "/predict", json.dumps({"inputs": text}).encode())
        connection.getresponse().read()

    offline = {"per_second": len(texts) / min(timed(loaded.predict, texts) for _ in range(3))}
    with _running("plmforge", "serve", model, "--precision", precision) as (port, _):
        # Each text goes both ways in turn, since the machine's speed drifts by more than is added.
        with closing(connection := HTTPConnection(HOST, port)):
            added = [timed(post, t) - timed(loaded.predict, [t]) for t in (texts * 4)[:400]]
        found = {"offline": offline, "added_ms": 1e3 * statistics.median(added)}
        return found | _driven(port, "/predict", texts, seconds)


def peer(
    data: str, model: str, base: str, tokens: int | None, seconds: float, workers: int, route: str
) -> Result:
    options = ["--workers", workers, "--no-access-log", "--log-level", "warning"]
    command = "uvicorn", "benchmarks.sides.pipeline_server:app", *options
    threads = 1 if route == "/threaded" else max(1, os.process_cpu_count() // workers)
    with _running(*command, PEER_MODEL=base, PEER_THREADS=str(threads)) as (port, _):
        time.sleep(3 * (workers - 1))
        return _driven(port, route, texts_for(data, model, tokens), seconds)


def completions(data: str, model: str, seconds: float) -> Result:
    """Requests for up to 32 tokens after a short prompt."""
    bodies = [{"prompt": text, "max_tokens": 32} for text in texts_for(data, model, None)]
    with _running("plmforge", "serve", model) as (port, _):
        return {str(n): _wrk(port, "/v1/completions", bodies, n, seconds) for n in (1, 32)}


def overload(data: str, model: str, seconds: float, clients: int = 192) -> Result:
    """Three clients for each place in the queue. One request in four is abandoned."""
    texts = texts_for(data, model, None) + texts_for(data, model, 128)
    wanted, seen, memory = plmforge.load(model).predict(texts), Counter[str](), []

    async def ask(port: int, chance: random.Random) -> str:
        rows = chance.sample(range(len(texts)), chance.choice([1, 1, 1, 2, 8, 40]))
        body = json.dumps({"inputs": [[texts[row]] for row in rows], "top_k": 1}).encode()
        head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
        request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        reader, writer = await asyncio.open_connection(HOST, port)
        try:
            if (draw := chance.random()) < 0.25:
                writer.write(request[: chance.randrange(len(request))] if draw < 0.08 else request)
                await asyncio.sleep(chance.random() / 4)
                return "abandoned"
            writer.write(request)
            head, _, answer = (await reader.read()).partition(b"\r\n\r\n")
        finally:
            writer.transport.abort() if chance.random() < 0.5 else writer.close()
        if (status := head[9:12].decode()) != "200":
            return status
        agree = (
            abs(best["score"] - wanted[row]["score"]) < 0.02
            and (best["label"] == wanted[row]["label"] or best["score"] < 0.51)
            for row, [best] in zip(rows, json.loads(answer), strict=True)
        )
        return status if all(agree) else "mixed up"

    async def client(port: int, seed: int, end: float) -> None:
        chance = random.Random(seed)
        while time.monotonic() < end:
            seen[outcome := await ask(port, chance)] += 1
            await asyncio.sleep(0.25 * (outcome == "429"))

    async def run(port: int, process: psutil.Process) -> None:
        end = time.monotonic() + seconds
        async with asyncio.timeout(seconds + 60), asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(client(port, seed, end))
            for _ in range(5):
                await asyncio.sleep(seconds / 5)
                memory.append(round(process.memory_info().rss / 2**20))

    with _running("plmforge", "serve", model, "--max-queue", clients // 3) as (port, process):
        asyncio.run(run(port, psutil.Process(process.pid)))
    return {"outcomes": dict(seen), "memory_mb": memory, "exit": process.returncode}


def fuzz(model: str, examples: int) -> Result:
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    with _running("plmforge", "serve", model) as (port, _), tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("schemathesis"), "run", "--checks", checks]
        command += [f"http://{HOST}:{port}/openapi.json", "--max-examples", str(examples)]
        return {"exit": subprocess.run(command, cwd=folder, check=False).returncode}

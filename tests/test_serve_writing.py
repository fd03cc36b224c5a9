"""Completions over HTTP, and texts that join a running batch."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import plmforge
from tests.generators import save_generator
from tests.helpers import sentence
from tests.servers import answer, metric, raw_request, serving, wait_until


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    save_generator(folder := tmp_path_factory.mktemp("gpt2"), "gpt2")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }} . {% endfor %}"
    )
    with serving(folder) as client:
        client.api = openai.OpenAI(base_url=f"{client.address}/v1", api_key="-", max_retries=0)
        yield client


@pytest.mark.parametrize("engine", ["graphs", "torch"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bart"])
def test_a_text_is_the_same_whenever_it_joins_a_batch(tmp_path, name, engine):
    from plmforge.inference.generation.on_torch import TorchEngine

    save_generator(tmp_path, name)
    model, rng = plmforge.load(tmp_path, device="cpu"), random.Random(0)
    writer = model.writer
    writer.engine = TorchEngine(model.on_torch.network) if engine == "torch" else writer.engine
    asks = [
        (
            {"max_new_tokens": rng.randint(1, 16), "temperature": rng.choice([0, 1]), "seed": n},
            sentence(rng, rng.choice([1, 2, 9])),
        )
        for n in range(30)
    ]
    wanted = [writer.asked(options).generate([prompt])[0].tokens for options, prompt in asks]
    attempts = [writer.asked(o).attempt(writer.prompter.sources([p])[0]) for o, p in asks]
    waiting, dropped = attempts[::-1], attempts[3::7]

    def arrivals():
        for attempt in dropped:
            attempt.finish = attempt.finish or ("dropped" if attempt.tokens else None)
        return [waiting.pop() for _ in range(min(len(waiting), rng.choice([0, 0, 0, 1, 1, 4])))]

    while waiting:
        for _ in writer.passes(arrivals):
            pass
    for attempt, tokens in zip(attempts, wanted, strict=True):
        assert attempt.tokens == tokens[: 1 if any(attempt is each for each in dropped) else None]


def test_the_openai_client_completes(client):
    prompts, model = ["soup and", "the old piano was"], client.service.model
    wanted = model.generate(prompts, max_new_tokens=9)
    found = client.api.completions.create(model="any", prompt=prompts, max_tokens=9, top_p=1)
    assert [(c.index, c.text, c.finish_reason) for c in found.choices] == [
        (i, t, "length") for i, t in enumerate(wanted)
    ]
    read = sum(map(len, model.writer.prompter.sources(prompts)))
    assert (found.usage.prompt_tokens, found.usage.total_tokens) == (read, read + 18)
    openai.types.Completion.model_validate(answer(client, "/v1/completions", prompt="a"))

    options = {"stream": True, "echo": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.api.completions.create(
        model="any", prompt=prompts, max_tokens=9, **options
    )
    pieces = [chunk.choices[0] for chunk in chunks]
    for index, prompt in enumerate(prompts):
        own = [piece for piece in pieces if piece.index == index]
        assert "".join(piece.text for piece in own) == prompt + wanted[index]
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"]
    assert (len(chunks) > 4, last.usage, last.choices) == (True, found.usage, [])

    stop = wanted[0][4:7]
    [stopped] = client.api.completions.create(model="any", prompt=prompts[0], stop=stop).choices
    assert (stopped.text, stopped.finish_reason) == (wanted[0].partition(stop)[0], "stop")
    assert answer(client, "/predict", inputs=prompts[0]) == model.predict(prompts[0])[0]


def test_a_truncated_prompt_leaves_room_for_an_answer(client):
    model, prompt = client.service.model, "soup " * 300
    [wanted] = model.generate(prompt, max_length=model.config.window * 3 // 4)
    assert answer(client, "/predict", inputs=prompt, truncate=True)["output"] == wanted


def test_a_model_with_relative_positions_stops_at_its_window(tmp_path):
    save_generator(tmp_path, "t5")
    with serving(tmp_path) as client:
        found = answer(client, "/v1/completions", prompt="soup", max_tokens=2**31)
        assert found["usage"]["completion_tokens"] <= client.service.model.config.window


def test_chat(client):
    messages = [{"role": "system", "content": "good"}, {"role": "user", "content": "soup"}]
    [wanted] = client.service.model.generate(messages, max_new_tokens=6)
    options = {"model": "any", "messages": messages, "max_completion_tokens": 6}
    assert client.api.chat.completions.create(**options).choices[0].message.content == wanted
    with client.api.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as stream:
        assert "".join(e.delta for e in stream if e.type == "content.delta") == wanted


def test_clients_with_different_settings_get_the_serial_results(client):
    rng = random.Random(0)
    bodies = [
        {
            "prompt": sentence(rng, rng.randint(1, 9)),
            "max_tokens": rng.randint(1, 20),
            "n": rng.randint(1, 3),
        }
        | {"temperature": rng.choice([0, 0.7]), "seed": seed - 20}
        for seed in range(48)
    ]

    def ask(body):
        return answer(client, "/v1/completions", **body)["choices"]

    with ThreadPoolExecutor(16) as pool:
        assert [*pool.map(ask, bodies)] == [*map(ask, bodies)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "soup " * 200}, "tokens"),
        ({"prompt": "soup " * 200, "stream": True}, "tokens"),
        ({"prompt": [1, 2]}, "Token ids"),
        ({"logprobs": 0}, "logprobs"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_what_it_cannot_do_is_refused(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.api.completions.create(model="any", **{"prompt": "a"} | fields)


@pytest.mark.parametrize("streams", [False, True])
def test_writing_stops_when_the_client_leaves(client, streams):
    body = json.dumps({"prompt": ["a"] * 1000, "max_tokens": 30, "stream": streams}).encode()
    before = metric(client, "plmforge_batch_size_sum")
    with raw_request(client, f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}", body):
        wait_until(lambda: metric(client, "plmforge_batch_size_sum") > before)
    wait_until(lambda: not metric(client, "plmforge_queue"))
    wait_until(lambda: not client.service.writing._running)
    assert metric(client, "plmforge_batch_size_sum") - before < 1000 * 30 / 2

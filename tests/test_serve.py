"""What each route answers."""

import base64
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

import plmforge
from tests.helpers import WINDOW, make_rows, save_reference, sentence
from tests.servers import answer, serving
from tests.task_rows import task_rows

LONG = " ".join(["soup bread"] * WINDOW + ["goal match"] * WINDOW)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return folder, save_reference(
        folder, "bert", "AutoModelForSequenceClassification", num_labels=4
    )


@pytest.fixture(scope="module")
def client(published):
    with serving(published[0]) as client:
        yield client


def reference(published, *sides, side="right"):
    folder, model = published
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side=side)
    with torch.no_grad():
        return model(
            **tokenizer(*sides, truncation=True, max_length=WINDOW, return_tensors="pt")
        ).logits[0]


def in_label_order(found):
    return [each["score"] for each in sorted(found, key=lambda each: each["label"])]


def test_two_strings_are_one_pair_and_a_batch_is_nested(client, published):
    pair = answer(client, "/predict", inputs=["soup", "goal"])
    assert all(each.keys() == {"label", "score"} for each in pair)
    assert pair == sorted(pair, key=lambda each: -each["score"])
    assert in_label_order(pair) == pytest.approx(
        reference(published, "soup", "goal").softmax(0), abs=1e-4
    )
    batch = answer(
        client, "/predict", inputs=[["soup"], ["goal"], ["soup", "goal"]], raw_scores=True
    )
    for found, sides in zip(batch, [["soup"], ["goal"], ["soup", "goal"]], strict=True):
        assert in_label_order(found) == pytest.approx(reference(published, *sides), abs=1e-4)
    alone = answer(client, "/predict", inputs="soup")
    assert answer(client, "/predict", inputs=["soup"]) == alone
    assert answer(client, "/predict", inputs={"text": "soup"}, top_k=2) == alone[:2]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("sides", [[LONG], ["a piano song", LONG], [LONG * 200]])
def test_truncation_matches_transformers(client, published, side, sides):
    options = {"truncate": True, "truncation_direction": side.title(), "raw_scores": True}
    found = answer(client, "/predict", inputs=sides, **options)
    assert in_label_order(found) == pytest.approx(reference(published, *sides, side=side), abs=1e-4)


def test_sixteen_clients_with_different_truncation_get_the_serial_results(client):
    rng, requests = random.Random(0), []
    for _ in range(160):
        text, route = sentence(rng, rng.choice([3, 60, 150])), rng.choice(["/predict", "/embed"])
        cut = {
            "truncate": rng.random() < 0.6,
            "truncation_direction": rng.choice(["Left", "Right"]),
        }
        requests.append((route, {"inputs": text, **cut}))

    def ask(request):
        found = answer(client, request[0], **request[1])
        return found[0] if request[0] == "/embed" else in_label_order(found)

    with ThreadPoolExecutor(16) as pool:
        for together, alone in zip([*pool.map(ask, requests)], map(ask, requests), strict=True):
            assert together == pytest.approx(alone, abs=1e-4)


def test_embed(client, published):
    texts, model = ["soup and bread", LONG, " "], plmforge.load(published[0])
    raw = model.embed(texts)
    unit = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    np.testing.assert_allclose(answer(client, "/embed", inputs=texts), unit, atol=1e-5)
    np.testing.assert_allclose(
        answer(client, "/embed", inputs=texts[0], normalize=False), raw[:1], atol=1e-5
    )
    [ids] = model.bundle.described.tokenizer.encode(texts[:1])
    np.testing.assert_allclose(answer(client, "/embed", inputs=[2, *ids, 3]), unit[:1], atol=1e-5)
    [short] = answer(client, "/embed", inputs=texts[0], dimensions=8)
    np.testing.assert_allclose(short, raw[0, :8] / np.linalg.norm(raw[0, :8]), atol=1e-5)


def test_the_openai_client_embeds(client):
    texts, api = (
        ["soup and bread", "goal"],
        openai.OpenAI(base_url=f"{client.address}/v1", api_key="-"),
    )
    wanted, found = (
        answer(client, "/embed", inputs=texts),
        api.embeddings.create(input=texts, model="any"),
    )
    np.testing.assert_allclose([each.embedding for each in found.data], wanted, atol=1e-6)
    assert (found.usage.prompt_tokens, [each.index for each in found.data]) == (8, [0, 1])
    packed = answer(client, "/v1/embeddings", input=texts[0], encoding_format="base64")["data"][0]
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(packed["embedding"]), "<f4"), wanted[0], atol=1e-6
    )
    openai.types.CreateEmbeddingResponse.model_validate(
        answer(client, "/v1/embeddings", input=texts)
    )
    assert (
        [model.id for model in api.models.list()] == [api.models.retrieve("model").id] == ["model"]
    )
    for ids in [[15339, 1917]], [5, 6]:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            api.embeddings.create(input=ids, model="any")


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/predict", b"{", 400, "Invalid JSON"),
        ("/predict", b'{"inputs": "\\ud800"}', 400, "Invalid JSON"),
        ("/predict", b'{"inputs": "\xff"}', 400, "Invalid JSON"),
        ("/predict", b"[" * 10**5, 400, "Invalid JSON"),
        ("/predict", b'{"text": "a"}', 422, "inputs: Field required"),
        ("/predict", b'{"inputs": ["a", "b", "c"]}', 422, '[["a"], ["b"]]'),
        ("/predict", b'{"inputs": []}', 400, "no input"),
        ("/predict", b'{"inputs": [["a"], [" "]]}', 400, "Input 1 is empty"),
        ("/predict", b'{"inputs": "a", "top_k": 0}', 422, "top_k"),
        ("/predict", b'{"inputs": "%s"}' % (b"a " * 60_000), 413, "truncate"),
        ("/embed", b'{"inputs": [""]}', 400, "Input 0 is empty"),
        ("/embed", b'{"inputs": [99999]}', 422, "token ids"),
        ("/embed", b'{"inputs": "a", "dimensions": 99}', 422, "have 32"),
        ("/embed", b'{"inputs": "a", "prompt_name": "query"}', 422, "prompt_name"),
        ("/embed", b'{"inputs": [%s"a"]}' % (b'"a",' * 1024), 413, "--max-batch"),
        ("/rerank", b'{"query": "a", "texts": ["b"]}', 424, "one score"),
        ("/v1/completions", b'{"prompt": "a"}', 424, "does not generate"),
        ("/v1/embeddings", b'{"input": {}}', 400, "input: Give a text"),
        ("/nowhere", b"{}", 404, "openapi.json"),
        ("/health", b"{}", 405, "Method Not Allowed"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_refusal_names_its_cause(client, route, body, status, cause):
    response = client.post(route, content=body)
    error = response.json()["error"]
    assert response.status_code == status
    assert cause in (error["message"] if route.startswith("/v1") else error)


def test_health_metrics_and_the_schema(client):
    answer(client, "/predict", inputs="soup")
    client.get("/secret-words")
    text = client.get("/metrics").text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    counted = {(*s.labels.values(),) for s in samples if s.name == "plmforge_requests_total"}
    assert {("/predict", "200"), ("other", "404")} <= counted
    assert "secret" not in text
    assert client.get("/health").status_code == 200
    assert client.get("/info").json()["model_type"]["classifier"]["label2id"]["LABEL_3"] == 3
    routes = {"/predict", "/embed", "/rerank", "/v1/embeddings", "/v1/completions", "/v1/models"}
    assert routes <= client.get("/openapi.json").json()["paths"].keys()


@pytest.mark.parametrize("kind", ["ner", "qa", "choice", "extract"])
def test_a_task_without_labels_answers_as_in_python(trained, kind):
    keys = {"ner": ["tokens"], "qa": ["question", "context"], "extract": ["text"]}
    rows = [
        {k: row[k] for k in keys.get(kind, ["context", "question", "choices"])}
        for row in task_rows(kind, 6, 1)
    ]
    wanted = plmforge.load(trained(kind)).predict(rows)
    with serving(trained(kind)) as client:
        assert answer(client, "/predict", inputs=rows) == wanted
        if kind != "choice":
            sides = [[" ".join(v) if kind == "ner" else v for v in row.values()] for row in rows]
            assert answer(client, "/predict", inputs=sides) == wanted
        wrong = ["a"] if kind == "qa" else ["a", "b"]
        assert client.post("/predict", json={"inputs": wrong}).status_code == 422


def test_entities_keep_their_places_in_a_text_cut_on_the_left(trained):
    text = f"soup {sentence(random.Random(0), 200)} 🍜 bread was good"
    with serving(trained("ner")) as client:
        found = answer(client, "/predict", inputs=text, truncate=True, truncation_direction="Left")
    assert [text[each["start"] : each["end"]] for each in found["entities"]] == ["bread"]


def test_thresholds_and_values_reach_the_client(trained, base):
    with serving(trained("multilabel")) as client:
        for row in task_rows("multilabel", 5, 1):
            found, [wanted] = (
                answer(client, "/predict", inputs=row["text"]),
                client.service.model.predict(row["text"]),
            )
            assert [each["label"] for each in found if each["given"]] == wanted["labels"]
    with serving(trained("regression")) as client:
        [wanted] = client.service.model.predict("soup")
        assert answer(client, "/predict", inputs="soup") == [
            {"score": wanted["label"], "label": "value"}
        ]
    model = plmforge.train(make_rows(300), model=base, out="sure", epochs=0, min_precision=0.9)
    with serving("sure") as client:
        for text in "a an the", "soup bread cheese soup":
            given = [
                each["label"] for each in answer(client, "/predict", inputs=text) if each["given"]
            ]
            assert given == [*filter(None, [model.predict(text)[0]["label"]])]


@pytest.mark.parametrize("kind", ["rerank", "embedding"])
def test_rerank(trained, kind):
    texts = ["goal was good", "soup was good", ""]
    raw = [
        each["score"]
        for each in plmforge.load(trained(kind)).predict([("bread", t) for t in texts])
    ]
    with serving(trained(kind), max_body=2000) as client:
        found = answer(
            client, "/rerank", query="bread", texts=texts, raw_scores=True, return_text=True
        )
        assert found == [
            {"index": i, "score": raw[i], "text": texts[i]} for i in np.argsort(raw)[::-1]
        ]
        best = answer(client, "/rerank", query="bread", texts=texts)[0]
        squashed = 1 / (1 + np.exp(-max(raw))) if kind == "rerank" else max(raw)
        assert best == {"index": np.argmax(raw), "score": pytest.approx(squashed)}
        assert (
            client.post("/rerank", json={"query": "a" * 900, "texts": ["b"] * 9}).status_code == 413
        )


def test_masks_and_a_bare_encoder(encoder, base):
    with serving(encoder) as client:
        assert [answer(client, "/predict", inputs="soup [MASK]")] == client.service.model.predict(
            "soup [MASK]"
        )
        assert client.post("/predict", json={"inputs": [["[MASK]"], ["a"]]}).status_code == 422
    with serving(base) as client:
        assert client.post("/predict", json={"inputs": "a"}).status_code == 424
        assert len(answer(client, "/embed", inputs="a")[0]) == 64


def test_input_that_is_small_to_send_and_large_to_read_is_refused(trained, encoder):
    for folder, inputs, status in [
        (encoder, f"a{' ' * 1_900_000}b [MASK]", 413),
        (trained("choice"), {"question": "", "choices": [""] * 9000 + ["a"]}, 413),
        (trained("ner"), {"tokens": "[" * 3000 + "]" * 3000}, 422),
    ]:
        with serving(folder) as client:
            assert client.post("/predict", json={"inputs": inputs}).status_code == status

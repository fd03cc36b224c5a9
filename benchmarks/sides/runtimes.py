"""The inference peers: OpenVINO, ONNX Runtime and CTranslate2, each in int8 and tuned.

They run the product's weights as transformers' BERT, with the same pooling and head.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.harness import Result
from benchmarks.sets import hits, load
from benchmarks.sides.timing import latency, texts_of, throughput

# Neither library may report its use to anyone.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
THREADS = len(os.sched_getaffinity(0))
CALIBRATION_ROWS = 128

Feed = dict[str, np.ndarray]
Run = Callable[[list[Feed]], list[np.ndarray]]
"""From padded batches to the pooled vectors of each, or to those of its tokens."""


def convert(model: str, folder: str, converted: str, texts: list | None = None) -> Result:
    """Write each peer's int8 model under `converted`. `folder` has the rows to calibrate on."""
    import torch
    import transformers

    import plmforge

    target = Path(converted)
    plmforge.export(model, out=target / "transformers", overwrite=True)
    encoder = transformers.BertModel.from_pretrained(
        target / "transformers", attn_implementation="eager"
    ).eval()
    # The export pools through one more layer, which would handicap the peers.
    encoder.config.num_hidden_layers = len(plmforge.load(model).config.network.encoder.order)
    del encoder.encoder.layer[encoder.config.num_hidden_layers :]
    encoder.save_pretrained(target / "encoder")
    transformers.AutoTokenizer.from_pretrained(target / "transformers").save_pretrained(
        target / "encoder"
    )

    class Pooled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = encoder

        def forward(self, ids, mask, segments):
            bias = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
            states = self.encoder.embeddings(ids, segments)
            for layer in self.encoder.encoder.layer:
                mixed = _attention(layer.attention.self, states, bias)
                states = layer.attention.output(mixed, states)
                states = layer.output(layer.intermediate(states), states)
            if _tags(target):
                return states
            return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    texts = texts or texts_of(load(folder, "train")[:CALIBRATION_ROWS])
    feeds, _ = batches(open_tokenizer(model), texts, 4)
    torch.onnx.export(
        Pooled(),
        tuple(torch.from_numpy(feeds[0][name]) for name in INPUTS),
        target / "fp32.onnx",
        input_names=INPUTS,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUTS},
        opset_version=17,
        dynamo=False,
    )
    _convert_openvino(target, feeds)
    _convert_onnxruntime(target, encoder.config)
    _convert_ctranslate2(target)
    return {}


def _tags(converted: Path) -> bool:
    """Whether the model needs each token's vector."""
    return "ForTokenClassification" in (converted / "transformers" / "config.json").read_text()


def _attention(own, states, bias):
    """Spelt in the way that the peers recognise, and fuse."""
    rows = states.size()[:-1]
    query, key, value = (
        part(states)
        .view(*rows, own.num_attention_heads, own.attention_head_size)
        .permute(0, 2, 1, 3)
        for part in (own.query, own.key, own.value)
    )
    scores = query @ key.transpose(-1, -2) / own.attention_head_size**0.5 + bias
    return (scores.softmax(-1) @ value).permute(0, 2, 1, 3).reshape(*rows, own.all_head_size)


def _convert_openvino(target: Path, feeds: list[Feed]) -> None:
    import nncf
    import openvino

    quantised = nncf.quantize(
        openvino.Core().read_model(target / "fp32.onnx"),
        nncf.Dataset(feeds),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(feeds),
    )
    openvino.save_model(quantised, target / "int8.xml", compress_to_fp16=False)


def _convert_onnxruntime(target: Path, config) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(
        str(target / "fp32.onnx"), "bert", config.num_attention_heads, config.hidden_size
    )
    print(fused.get_fused_operator_statistics())
    fused.save_model_to_file(str(target / "fused.onnx"))
    quantize_dynamic(
        target / "fused.onnx",
        target / "int8.onnx",
        per_channel=True,
        reduce_range=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _convert_ctranslate2(target: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(str(target / "encoder"))
    converter.convert(str(target / "ctranslate2"), quantization="int8", force=True)


def open_tokenizer(model: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(Path(model, "tokenizer.json")))
    tokenizer.enable_truncation(json.loads(Path(model, "config.json").read_text())["window"])
    return tokenizer


def batches(tokenizer: Tokenizer, texts: list, size: int) -> tuple[list[Feed], np.ndarray]:
    """Batches of texts sorted by length, and the order that they are in."""
    encodings = tokenizer.encode_batch_fast(texts)
    order = np.argsort([-len(encoding) for encoding in encodings], kind="stable")
    feeds = []
    for start in range(0, len(order), size):
        batch = [encodings[row] for row in order[start : start + size]]
        arrays = np.zeros((3, len(batch), len(batch[0])), np.int64)
        for row, encoding in enumerate(batch):
            arrays[:, row, : len(encoding)] = (
                encoding.ids,
                encoding.attention_mask,
                encoding.type_ids,
            )
        feeds.append(dict(zip(INPUTS, arrays, strict=True)))
    return feeds, order


def openvino_run(converted: Path, streams: int, file: str = "int8.xml") -> Run:
    import openvino

    settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": THREADS}
    compiled = openvino.Core().compile_model(converted / file, "CPU", settings)
    queue, alone = openvino.AsyncInferQueue(compiled, 2 * streams), compiled.create_infer_request()

    def run(feeds: list[Feed]) -> list[np.ndarray]:
        if len(feeds) == 1:
            return [alone.infer(feeds[0], share_inputs=True)[0]]
        results = {}
        queue.set_callback(lambda r, i: results.update({i: r.get_output_tensor(0).data.copy()}))
        for index, feed in enumerate(feeds):
            queue.start_async(feed, index)
        queue.wait_all()
        return [results[index] for index in range(len(feeds))]

    return run


def _in_streams(streams: int, one: Callable[[Feed], np.ndarray]) -> Run:
    pool = ThreadPoolExecutor(streams)
    return lambda feeds: list((pool.map if streams > 1 and feeds[1:] else map)(one, feeds))


def _onnxruntime(converted: Path, streams: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS // streams
    session = onnxruntime.InferenceSession(converted / "int8.onnx", options)
    kinds = {i.name: np.int32 if "32" in i.type else np.int64 for i in session.get_inputs()}
    return _in_streams(
        streams, lambda feed: session.run(None, {n: feed[n].astype(kinds[n]) for n in kinds})[0]
    )


def _ctranslate2(converted: Path, streams: int) -> Run:
    import ctranslate2

    encoder = ctranslate2.Encoder(
        str(converted / "ctranslate2"), inter_threads=streams, intra_threads=THREADS // streams
    )

    tags = _tags(converted)

    def one(feed: Feed) -> np.ndarray:
        ids, mask, segments = (feed[name] for name in INPUTS)
        lengths = mask.sum(1)
        rows, kinds = (
            [r[:n] for r, n in zip(a.tolist(), lengths, strict=True)] for a in (ids, segments)
        )
        states = np.array(encoder.forward_batch(rows, token_type_ids=kinds).last_hidden_state)
        if tags:
            return states
        return (mask[:, None].astype(np.float32) @ states)[:, 0] / lengths[:, None]

    return _in_streams(streams, one)


PEERS = {"OpenVINO": openvino_run, "ONNX Runtime": _onnxruntime, "CTranslate2": _ctranslate2}


class Classifier:
    def __init__(self, model: str, run: Run) -> None:
        self.run, self.tokenizer = run, open_tokenizer(model)
        self.labels = json.loads(Path(model, "config.json").read_text())["task"]["labels"]
        weights = load_file(Path(model, "model.safetensors"))
        self.weight, self.bias = weights["head.output.weight"].T, weights["head.output.bias"]

    def __call__(self, texts: list, batch_size: int = 1) -> list[str]:
        feeds, order = batches(self.tokenizer, texts, batch_size)
        pooled = np.concatenate(self.run(feeds))
        normed = (pooled - pooled.mean(1, keepdims=True)) / pooled.std(1, keepdims=True)
        best = np.empty_like(order)
        best[order] = (np.einsum("td,dc->tc", normed, self.weight) + self.bias).argmax(1)
        return [self.labels[index] for index in best]


def open_in_openvino(model: str, graph: Path) -> Callable[[list], object]:
    """Any graph with the usual three inputs."""
    run, tokenizer = openvino_run(graph.parent, THREADS, graph.name), open_tokenizer(model)
    return lambda texts: run(batches(tokenizer, texts, 32)[0])


def tune(peer: str, model: str, converted: str, folder: str, rows: int, sizes: list[int]) -> Result:
    """The fastest streams and batch size on dev rows, and the fastest streams for one text."""
    texts, seconds, waits = texts_of(load(folder, "dev")[:rows]), {}, {}
    classifiers = {s: Classifier(model, PEERS[peer](Path(converted), s)) for s in {1, THREADS}}
    for (streams, classify), size in product(classifiers.items(), sizes):
        classify(texts[: 2 * size], size)
        began = time.perf_counter()
        classify(texts, size)
        seconds[streams, size] = time.perf_counter() - began
    for streams, classify in classifiers.items():
        waits[streams] = latency(classify, texts[:10])
    print({key: round(len(texts) / value, 1) for key, value in seconds.items()}, waits)
    streams, batch_size = min(seconds, key=seconds.get)
    return {"streams": streams, "batch_size": batch_size, "alone": min(waits, key=waits.get)}


def measure(
    peer: str, model: str, converted: str, folder: str, rows: int, tuned: Result, seconds: float
) -> Result:
    test = load(folder, "test")[:rows]
    classify, alone = (
        Classifier(model, PEERS[peer](Path(converted), tuned[key])) for key in ("streams", "alone")
    )
    in_batches = partial(classify, batch_size=tuned["batch_size"])
    labels, speed = throughput(in_batches, texts_of(test), seconds)
    wait = latency(alone, texts_of(test))
    return {"texts_per_second": speed, "latency_ms": wait, "hits": hits(labels, test)}

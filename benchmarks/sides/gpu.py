"""The sides of the GPU benchmark: BERT-base with random weights, on texts of real lengths."""

import gc
import itertools
import json
import string
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

import plmforge
from benchmarks.sides.product import MeasuredEnough
from plmforge.checkpoints.folder import read_checkpoint
from plmforge.nn import accelerated
from plmforge.nn.network import Network
from plmforge.support.console import quiet
from plmforge.tasks.batches import make_batch
from plmforge.training.loop import Loop

LEVELS = (0, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1)
# Those quantiles of each training set's length in tokens, the rows to make, and the batch size.
CASES = {
    "banking77": ((4, 8, 9, 11, 14, 18, 28, 36, 51, 79), 20_000, 32),
    "mrpc": ((22, 33, 37, 44, 54, 62, 70, 74, 81, 98), 10_000, 32),
    "polarity": ((155, 324, 409, 512, 512, 512, 512, 512, 512, 512), 1600, 16),
}
PRETRAINING = (("roberta", 128), ("fast", 512))
VOCABULARY, LABELS, SECONDS, PEER_PASS_TOKENS = 30_522, 4, 2.0, 32_768
CUDA = torch.device("cuda")


class Turn:
    """Waits until every side is warm, and then has the GPU alone."""

    def __init__(self, barrier, lock) -> None:
        self.barrier, self.lock, self.taken = barrier, lock, False

    def time(self, step: Callable[[], int]) -> float:
        """Tokens a second. `step` returns its real tokens."""
        torch.cuda.synchronize()
        self.taken = True
        self.barrier.wait()
        with self.lock:
            step()
            torch.cuda.synchronize()
            began, tokens = time.perf_counter(), 0
            while time.perf_counter() - began < SECONDS:
                tokens += step()
            torch.cuda.synchronize()
            return tokens / (time.perf_counter() - began)

    def leave(self) -> None:
        if not self.taken:
            self.barrier.wait()
        self.barrier.wait()
        gc.collect()
        torch.cuda.empty_cache()


def write_inputs(folder: Path) -> None:
    names = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = np.array(list(itertools.islice(names, VOCABULARY - len(specials))))
    vocabulary = {token: index for index, token in enumerate([*specials, *words.tolist()])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder / "model")
    config = transformers.BertConfig(num_labels=LABELS)
    transformers.BertForSequenceClassification(config).save_pretrained(folder / "model")
    chance = np.random.default_rng(0)

    def text(count: int) -> str:
        return " ".join(words[chance.zipf(1.2, count) % len(words)])

    for name, (quantiles, count, _) in CASES.items():
        lengths = np.interp(chance.random(count), LEVELS, quantiles).round().astype(int)
        (folder / f"{name}.json").write_text(json.dumps([text(n - 2) for n in lengths]))
    documents = (" ".join(f"{text(20)}." for _ in range(200)) for _ in range(150))
    (folder / "corpus.txt").write_text("\n\n".join(documents))


def _case(folder: Path, index: int) -> tuple[list[str], int]:
    name, (_, _, batch_size) = list(CASES.items())[index]
    return json.loads((folder / f"{name}.json").read_text()), batch_size


def _peer(folder: Path, mode: str, dtype: torch.dtype):
    model = transformers.BertForSequenceClassification.from_pretrained(
        folder / "model", dtype=dtype
    )
    forward, tokenizer = (
        model.to(CUDA),
        transformers.AutoTokenizer.from_pretrained(folder / "model"),
    )
    if mode != "eager":
        style = "reduce-overhead" if mode == "graphs" else None
        forward = torch.compile(model, dynamic=True, mode=style)
    return model, forward, tokenizer


def matrix_rate() -> float:
    a, b = torch.randn(2, 8192, 8192, device=CUDA, dtype=torch.bfloat16)
    for count in 3, 10:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            a @ b
    torch.cuda.synchronize()
    return count * 2 * 8192**3 / (time.perf_counter() - began)


def check(folder: Path) -> dict[str, float]:
    """The third pass is a replay. Its logits and a deep gradient must be within bf16's error."""
    texts, (model, _, tokenizer) = _case(folder, 1)[0][:32], _peer(folder, "eager", torch.float32)
    theirs = model(**tokenizer(texts, padding=True, return_tensors="pt").to(CUDA)).logits
    theirs[:, 0].sum().backward()
    source = read_checkpoint(folder / "model")
    network = Network.of(source.config.network, source.weights, CUDA)
    network.compute_in(torch.bfloat16)
    batch = make_batch(source.tokenize((text,) for text in texts), np.arange(32), 2**16)
    for _ in range(3):
        network.zero_grad()
        (ours := network(batch))[:, 0].sum().backward()
    grads = (
        network.encoder.layers[0].feed_forward.up.weight.grad,
        model.bert.encoder.layer[0].intermediate.dense.weight.grad,
    )
    pairs = {"logits": (ours.detach(), theirs.detach()), "gradient": grads}
    errors = {name: round(float((a - b).norm() / b.norm()), 4) for name, (a, b) in pairs.items()}
    if not all(error < 0.05 for error in errors.values()):
        raise SystemExit(f"The GPU path is wrong: {errors}")
    return errors


def peer_training(folder: Path, index: int, mode: str, turn: Turn) -> float:
    """A bare loop, which is faster than the Trainer, on batches that are ready in pinned memory."""
    (texts, size), (model, forward, tokenizer) = (
        _case(folder, index),
        _peer(folder, mode, torch.float),
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
    texts, batches = sorted(texts[: 50 * size], key=len), []  # As the Trainer groups them.
    for start in np.random.default_rng(0).permutation(range(0, len(texts), size)):
        part = texts[start : start + size]
        batch = tokenizer(part, padding=True, pad_to_multiple_of=8, return_tensors="pt")
        batch["labels"] = torch.randint(LABELS, (size,))
        batches.append({name: tensor.pin_memory() for name, tensor in batch.items()})

    def step(batch: dict) -> int:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(**{k: v.to(CUDA, non_blocking=True) for k, v in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return int(batch["attention_mask"].sum())

    for batch in 3 * list({batch["input_ids"].shape: batch for batch in batches}.values()):
        step(batch)
    stream = itertools.cycle(batches)
    return turn.time(lambda: step(next(stream)))


@torch.no_grad()
def peer_inference(folder: Path, index: int, mode: str, turn: Turn) -> float:
    """From texts to labels, sorted by length. It tokenises a batch while the last one runs."""
    texts, (_, forward, tokenizer) = _case(folder, index)[0], _peer(folder, mode, torch.bfloat16)
    backend, tokens = tokenizer.backend_tokenizer, sum(text.count(" ") + 3 for text in texts)
    backend.enable_padding(pad_to_multiple_of=8)
    size = min(1024, 1 << (PEER_PASS_TOKENS * len(texts) // tokens).bit_length() - 1)

    def classify() -> int:
        ranked, found = sorted(texts, key=len), []
        for start in range(0, len(texts), size):
            rows = backend.encode_batch_fast(ranked[start : start + size])
            ids = torch.from_numpy(np.array([row.ids for row in rows]))
            ids = ids.pin_memory().to(CUDA, non_blocking=True)
            found.append(forward(input_ids=ids, attention_mask=ids != 0).logits.argmax(1))
        torch.cat(found).tolist()
        return tokens

    for _ in range(3):
        classify()
    return turn.time(classify)


def _timed_steps(mode: str, turn: Turn, warm_up: int, job: Callable[[Path], object]) -> tuple:
    """The speed of a real job's steps, and its loop."""
    step, found = Loop._step, []

    def measure(loop: Loop) -> None:
        def counted() -> int:
            before = loop.progress.tokens
            step(loop)
            loop._read(latest_too=False)
            return loop.progress.tokens - before

        for _ in range(warm_up):
            counted()
        found.extend([turn.time(counted), loop])
        raise MeasuredEnough

    _choose(mode)
    with tempfile.TemporaryDirectory() as out, quiet(), suppress(MeasuredEnough):  # noqa: SIM117
        with patch.object(Loop, "_step", measure):
            job(Path(out, "model"))
    assert not found[1].progress.stopped
    return tuple(found)


def _choose(mode: str) -> None:
    """A long run compiles by itself, after about a minute."""
    accelerated.COMPILE_AFTER = 0 if mode == "compiled" else np.inf


def our_training(folder: Path, index: int, mode: str, turn: Turn) -> float:
    texts, size = _case(folder, index)
    rows = [{"text": t, "label": f"LABEL_{i % LABELS}"} for i, t in enumerate(texts[: 50 * size])]
    options = {"dev": rows[:8], "model": folder / "model", "batch_size": size, "epochs": 100}

    def job(out: Path) -> None:
        plmforge.train(rows, out=out, time="1h", set={"warm_start": False}, **options)

    return _timed_steps(mode, turn, 10 if size < 32 else 60, job)[0]


def our_inference(folder: Path, index: int, mode: str, turn: Turn) -> float:
    _choose(mode)
    texts, model = _case(folder, index)[0], plmforge.load(folder / "model")
    tokens = sum(text.count(" ") + 3 for text in texts)
    for _ in range(3):
        model.predict(texts)
    return turn.time(lambda: model.predict(texts) and tokens)


def our_pretraining(folder: Path, index: int, mode: str, turn: Turn) -> tuple[float, float]:
    """Tokens a second, and operations for each: layers, attention, and the masked words' head."""
    if index >= len(PRETRAINING):
        return 0, 0
    recipe, length = PRETRAINING[index]
    settings = {"batch_tokens": 2**17, "pass_tokens": 2**15 + 2**11, "dev_tokens": 2000}
    settings |= {"whole_sentences": False, "start": "random"}
    options = {"recipe": recipe, "size": "base", "vocab": folder / "model", "length": length}

    def job(out: Path) -> None:
        plmforge.pretrain(folder / "corpus.txt", out=out, steps=10_000, set=settings, **options)

    speed, loop = _timed_steps(mode, turn, 2, job)
    encoder, rate = loop.network.network.encoder, loop.settings.objective.masked.rate
    width = encoder.config.width
    seen = sum(min(length, 2 * (m.mixer.radius or length) + 1) for m in encoder.config.layers)
    products = sum(w.numel() for w in encoder.layers.parameters() if w.ndim > 1)
    return speed, 6 * (products + 2 * seen * width + rate * width * (VOCABULARY + width))

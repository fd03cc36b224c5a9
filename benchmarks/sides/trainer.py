"""The transformers Trainer as its best user sets it up: tokenised once, batches grouped by
length and padded to their longest row, fused AdamW, and bf16 where the processor has it."""

import random
import tempfile
import time

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from benchmarks.harness import Meter, Result
from benchmarks.sets import Row, hits, load


class Setup:
    def __init__(self, model: str, rows: list[Row], max_length: int, attention: str) -> None:
        self.labels = sorted({row["label"] for row in rows})
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.max_length = max_length
        self.model = AutoModelForSequenceClassification.from_pretrained(
            model, num_labels=len(self.labels), attn_implementation=attention
        )

    def encode(self, rows: list[Row]) -> list[dict]:
        sides = [[row[key] for row in rows] for key in ("text", "text_pair") if key in rows[0]]
        encoded = dict(self.tokenizer(*sides, truncation=True, max_length=self.max_length))
        index = {label: i for i, label in enumerate(self.labels)}
        encoded["labels"] = [index.get(row["label"], 0) for row in rows]
        return [dict(zip(encoded, v, strict=True)) for v in zip(*encoded.values(), strict=True)]

    def trainer(self, rows: list[Row], dev: list[Row] | None, out: str, **settings) -> Trainer:
        arguments = TrainingArguments(
            out,
            optim="adamw_torch_fused",
            train_sampling_strategy="group_by_length",
            use_cpu=True,
            dataloader_pin_memory=False,
            per_device_eval_batch_size=32,
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        return Trainer(
            self.model,
            arguments,
            train_dataset=self.encode(rows),
            eval_dataset=dev and sorted(self.encode(dev), key=lambda row: len(row["input_ids"])),
            processing_class=self.tokenizer,
            compute_metrics=lambda p: {"accuracy": (p[0].argmax(-1) == p[1]).mean()},
        )


def throughput(
    folder: str,
    model: str,
    precision: str,
    batch_size: int,
    max_length: int,
    seconds: float,
    attention: str,
) -> Result:
    train, meter = load(folder, "train"), Meter(seconds)
    setup = Setup(model, train, max_length, attention)
    with tempfile.TemporaryDirectory() as out:
        trainer = setup.trainer(
            train,
            None,
            out,
            bf16=precision == "bf16",
            per_device_train_batch_size=batch_size,
            num_train_epochs=100,
            save_strategy="no",
        )
        # Its sampler serves the longest batches first. A short measurement takes the same
        # batches in random order, so that it sees their true mix of lengths.
        rows = trainer.train_dataset
        order = list(trainer._get_train_sampler())
        batches = [order[i : i + batch_size] for i in range(0, len(order) - batch_size, batch_size)]
        random.Random(0).shuffle(batches)
        trainer.train_dataset = [rows[row] for batch in batches for row in batch]
        trainer.args.train_sampling_strategy = "sequential"

        class Count(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                batch = batches[(state.global_step - 1) % len(batches)]
                tokens = sum(len(rows[row]["input_ids"]) for row in batch)
                control.should_training_stop = meter.step(tokens)

        trainer.add_callback(Count())
        trainer.train()
    return meter.result()


def accuracy(
    folder: str,
    model: str,
    precision: str,
    lr: float,
    epochs: int,
    batch_size: int,
    seed: int,
    search: bool = False,
) -> Result:
    """Train, keeping the best epoch on dev. A `search` run scores dev once, and never test."""
    start = time.perf_counter()
    set_seed(seed)
    train, dev = load(folder, "train"), load(folder, "dev")
    # With dropout on a CPU, sdpa falls back to unfused operations and is no faster than eager.
    setup = Setup(model, train, 256, "eager")
    with tempfile.TemporaryDirectory() as out:
        trainer = setup.trainer(
            train,
            dev,
            out,
            bf16=precision == "bf16",
            learning_rate=lr,
            num_train_epochs=epochs,
            per_device_train_batch_size=batch_size,
            warmup_steps=0.1,
            weight_decay=0.01,
            seed=seed,
            eval_strategy="no" if search else "epoch",
            save_strategy="no" if search else "best",
            save_only_model=True,
            load_best_model_at_end=not search,
            metric_for_best_model="accuracy",
        )
        trainer.train()
        seconds = time.perf_counter() - start
        if search:
            return {"dev_accuracy": trainer.evaluate()["eval_accuracy"]}
        test = load(folder, "test")
        encoded = setup.encode(test)
        order = sorted(range(len(test)), key=lambda i: len(encoded[i]["input_ids"]))
        # Length grouping would shuffle the predictions too.
        trainer.args.train_sampling_strategy = "random"
        classes = trainer.predict([encoded[i] for i in order]).predictions.argmax(-1)
    labels = [setup.labels[c] for _, c in sorted(zip(order, classes, strict=True))]
    return {"seconds": seconds, "hits": hits(labels, test)}

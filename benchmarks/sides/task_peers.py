"""The usual transformers and sentence-transformers recipe for each task, on a tuned Trainer:
tokenised once, grouped by length, fused AdamW, and the best epoch on dev kept."""

import copy
import tempfile
import time

import numpy as np
import torch
import transformers
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed

from benchmarks import task_scores
from benchmarks.harness import Result
from benchmarks.sets import load
from plmforge.support.hardware import set_up

WINDOW, STRIDE, LONGEST_ANSWER = 256, 128, 30


def _rows(columns: dict) -> list[dict]:
    return [dict(zip(columns, v, strict=True)) for v in zip(*columns.values(), strict=True)]


class Recipe:
    """Regression on one text or on a pair. The other recipes change its parts."""

    kind, collator = "SequenceClassification", transformers.DataCollatorWithPadding
    sides = ("text", "text_pair")

    def __init__(self, name: str, train: list[dict], device: str, precision: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        # Each new shape makes oneDNN compile kernels.
        self.collate = self.collator(self.tokenizer, pad_to_multiple_of=8)
        self.bf16 = precision == "bf16"
        # With dropout on a CPU, sdpa falls back to unfused operations and is no faster than eager.
        attention = "eager" if device == "cpu" else "sdpa"
        model = getattr(transformers, f"AutoModelFor{self.kind}")
        self.model = model.from_pretrained(
            name, attn_implementation=attention, dtype=torch.float32, **self.head(train)
        )

    def head(self, train: list[dict]) -> dict:
        return {"num_labels": 1}

    def tokenize(self, rows: list[dict]) -> dict:
        sides = [[row[key] for row in rows] for key in self.sides if key in rows[0]]
        return dict(self.tokenizer(*sides, truncation=True, max_length=WINDOW))

    def encode(self, rows: list[dict]) -> list[dict]:
        return _rows(self.tokenize(rows) | {"labels": [float(row["label"]) for row in rows]})

    def outputs(self, features: list[dict]) -> list[np.ndarray]:
        order = sorted(range(len(features)), key=lambda i: self.length(features[i]))
        found, device = {}, self.model.device
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
            for start in range(0, len(order), 32):
                part = order[start : start + 32]
                batch = self.collate([dict(features[index]) for index in part])
                result = self.model.eval()(**{k: v.to(device) for k, v in batch.items()})
                logits = torch.stack(result[1:3], -1) if len(result) == 3 else result.logits
                found |= zip(part, logits.float().cpu().numpy(), strict=True)
        return [found[index] for index in range(len(features))]

    def length(self, feature: dict) -> int:
        return len(feature["input_ids"])

    def answer(self, rows: list[dict], tune: bool) -> list:
        """With `tune`, the rows are the dev split, on which thresholds are set."""
        return [float(logits[0]) for logits in self.outputs(self.encode(rows))]


class Multilabel(Recipe):
    def head(self, train: list[dict]) -> dict:
        self.labels = sorted({label for row in train for label in row["labels"]})
        return {"num_labels": len(self.labels), "problem_type": "multi_label_classification"}

    def encode(self, rows: list[dict]) -> list[dict]:
        flags = [[float(label in row["labels"]) for label in self.labels] for row in rows]
        return _rows(self.tokenize(rows) | {"labels": flags})

    def answer(self, rows: list[dict], tune: bool) -> list:
        features = self.encode(rows)
        logits, true = np.array(self.outputs(features)), np.array([f["labels"] for f in features])
        if tune:
            self.threshold = max(
                np.arange(-4, 2, 0.1),
                key=lambda t: (true * (logits > t)).sum() / (true + (logits > t)).sum(),
            )
        return [[self.labels[i] for i in np.flatnonzero(row > self.threshold)] for row in logits]


class Tagging(Recipe):
    kind, collator = "TokenClassification", transformers.DataCollatorForTokenClassification

    def head(self, train: list[dict]) -> dict:
        types = sorted({tag[2:] for row in train for tag in row["tags"]} - {""})
        self.tags = ["O", *(f"{edge}-{name}" for name in types for edge in "BI")]
        return {"num_labels": len(self.tags)}

    def encode(self, rows: list[dict]) -> list[dict]:
        words = [row["tokens"] for row in rows]
        encoded = self.tokenizer(words, is_split_into_words=True, truncation=True, max_length=512)
        self.words, labels = [encoded.word_ids(index) for index in range(len(rows))], []
        for row, owners in zip(rows, self.words, strict=True):
            labels.append(
                [
                    -100 if word in (None, before) else self.tags.index(row["tags"][word])
                    for before, word in zip([None, *owners], owners, strict=False)
                ]
            )
        return _rows(dict(encoded) | {"labels": labels})

    def answer(self, rows: list[dict], tune: bool) -> list:
        outputs, answers = self.outputs(self.encode(rows)), []
        for row, owners, logits in zip(rows, self.words, outputs, strict=True):
            first = dict(reversed(list(zip(owners, logits.argmax(1), strict=False))))
            answers.append([self.tags[first.get(word, 0)] for word in range(len(row["tokens"]))])
        return answers


class Reading(Recipe):
    kind = "QuestionAnswering"

    def head(self, train: list[dict]) -> dict:
        self.may_abstain, self.threshold = not all(row["answers"] for row in train), np.inf
        return {"num_labels": 2}

    def encode(self, rows: list[dict]) -> list[dict]:
        encoded = self.tokenizer(
            *([row[key] for row in rows] for key in ("question", "context")),
            truncation="only_second",
            max_length=384,
            stride=STRIDE,
            return_overflowing_tokens=True,
        )
        self.windows = list(zip(encoded.pop("overflow_to_sample_mapping"), encoded[:], strict=True))
        places = []
        for owner, window in self.windows:
            ends = [None]
            for truth in rows[owner]["answers"][:1]:
                start = truth["answer_start"]
                ends = [window.char_to_token(c, 1) for c in (start, start + len(truth["text"]) - 1)]
            places.append([0, 0] if None in ends else ends)
        starts, ends = zip(*places, strict=True)
        return _rows(dict(encoded) | {"start_positions": starts, "end_positions": ends})

    def answer(self, rows: list[dict], tune: bool) -> list:
        outputs = self.outputs(self.encode(rows))
        best, null = [(-np.inf, "")] * len(rows), np.full(len(rows), np.inf)
        for (owner, window), logits in zip(self.windows, outputs, strict=True):
            inside = np.flatnonzero(np.array(window.sequence_ids) == 1)
            gaps = inside[None] - inside[:, None]
            scores = logits[inside, 0, None] + logits[inside, 1]
            scores[(gaps < 0) | (gaps >= LONGEST_ANSWER)] = -np.inf
            first, last = inside[list(divmod(scores.argmax(), len(inside)))]
            text = rows[owner]["context"][window.offsets[first][0] : window.offsets[last][1]]
            best[owner] = max(best[owner], (scores.max(), text))
            null[owner] = min(null[owner], logits[0].sum())
        doubts, texts = null - [s for s, _ in best], [text for _, text in best]
        if tune and self.may_abstain:
            gains = task_scores.units("qa", rows, texts)[:, 0] - [not r["answers"] for r in rows]
            order = doubts.argsort()
            self.threshold = doubts[order[gains[order].cumsum().argmax()]]
        return [t if d <= self.threshold else "" for t, d in zip(texts, doubts, strict=True)]


class Choosing(Recipe):
    kind, collator = "MultipleChoice", transformers.DataCollatorForMultipleChoice

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        pad = self.collate
        self.collate = lambda rows: pad([{k: r[k] for k in r if k != "length"} for r in rows])

    def head(self, train: list[dict]) -> dict:
        return {}

    def length(self, feature: dict) -> int:
        return feature["length"]

    def encode(self, rows: list[dict]) -> list[dict]:
        features = []
        for row in rows:
            endings = [f"{row['question']} {choice}" for choice in row["choices"]]
            contexts = [row["context"]] * len(endings)
            encoded = self.tokenizer(contexts, endings, truncation=True, max_length=WINDOW)
            features.append(dict(encoded, label=row["label"], length=len(encoded["input_ids"][0])))
        return features

    def answer(self, rows: list[dict], tune: bool) -> list:
        return [int(logits.argmax()) for logits in self.outputs(self.encode(rows))]


class Reranking(Recipe):
    """Binary cross-entropy on each pair, as sentence-transformers trains a cross-encoder."""

    sides = ("query", "document")

    def head(self, train: list[dict]) -> dict:
        return {"num_labels": 1, "problem_type": "multi_label_classification"}

    def encode(self, rows: list[dict]) -> list[dict]:
        return _rows(self.tokenize(rows) | {"labels": [[float(row["label"])] for row in rows]})


RECIPES = {
    "regression": Recipe,
    "multilabel": Multilabel,
    "ner": Tagging,
    "qa": Reading,
    "choice": Choosing,
    "rerank": Reranking,
}


class KeepBest(TrainerCallback):
    def __init__(self, model: torch.nn.Module, score, each_epoch: bool) -> None:
        self.model, self.score, self.each_epoch, self.best = model, score, each_epoch, -np.inf

    def on_epoch_end(self, args, state, control, **kwargs) -> None:
        due = self.each_epoch or state.global_step >= state.max_steps
        if due and (score := np.nan_to_num(self.score())) > self.best:
            self.best, self.weights = score, copy.deepcopy(self.model.state_dict())
        self.model.train()


def settings(out: str, device: str, precision: str, lr, epochs, batch_size, seed) -> dict:
    return {
        "output_dir": out,
        "optim": "adamw_torch_fused",
        "use_cpu": device == "cpu",
        "dataloader_pin_memory": device != "cpu",
        "bf16": precision == "bf16",
        "learning_rate": lr,
        "num_train_epochs": epochs,
        "per_device_train_batch_size": batch_size,
        "warmup_steps": 0.1,
        "weight_decay": 0.01,
        "seed": seed,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def accuracy(folder: str, task: str, model: str, search: bool = False, **run) -> Result:
    """A `search` run scores dev once, and never test."""
    set_up()  # The peer gets our setting of the allocator, which makes it a third faster.
    start = time.perf_counter()
    set_seed(run["seed"])
    train, dev = load(folder, "train"), load(folder, "dev")
    recipe = RECIPES[task](model, train, run["device"], run["precision"])

    def units(rows: list[dict]) -> np.ndarray:
        return task_scores.units(task, rows, recipe.answer(rows, tune=rows is dev))

    keep = KeepBest(recipe.model, lambda: task_scores.score(task, units(dev)), not search)
    features = recipe.encode(train)
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(**settings(out, **run), remove_unused_columns=False)
        trainer = Trainer(recipe.model, arguments, recipe.collate, features, callbacks=[keep])
        trainer._get_train_sampler = lambda *_: transformers.trainer_pt_utils.LengthGroupedSampler(
            run["batch_size"], lengths=list(map(recipe.length, features))
        )
        trainer.train()
    seconds = time.perf_counter() - start
    if search:
        return {"dev": keep.best}
    recipe.model.load_state_dict(keep.weights)
    units(dev)
    return {"seconds": seconds, "dev": keep.best, "units": units(load(folder, "test")).tolist()}

"""Runs a network on torch: on accelerators, in bf16, and on very long windows."""

from threading import Lock
from typing import Any

import torch

from plmforge.checkpoints.bundle import Bundle, as_tensors
from plmforge.inference.engine import Vectors
from plmforge.nn.layout import Ints
from plmforge.nn.network import Network
from plmforge.nn.subspaces import subspace_pooled
from plmforge.support.hardware import Hardware
from plmforge.tasks.batches import pack, runs
from plmforge.text.windows import Windows


class TorchEngine:
    def __init__(self, bundle: Bundle, hardware: Hardware) -> None:
        weights, config = as_tensors(bundle.arrays("fp32")), bundle.described.config
        self.network = Network.of(config.network, weights, hardware.device)
        self.network.requires_grad_(False).compute_in(hardware.dtype)
        self.hardware = hardware
        self._busy = Lock()  # One pass already fills the device.

    def encode(self, texts: Windows, windows: Ints, purpose: Any) -> list[Vectors]:
        network, results = self.network, []
        answers = purpose == "answer"
        pooling = network.config.pooling if answers else purpose
        with self._busy:
            for run in runs(texts.lengths[windows], self.hardware.pass_tokens):
                ids, layout = pack(texts, windows[run])
                if purpose == "sbert-wk":
                    results.append(subspace_pooled(network.encoder, ids, layout))
                elif purpose == "none":
                    results.append(network.encoder(ids, layout)[0])
                else:
                    results.append(network.pool_windows(ids, layout, pooling, may_leave=answers))
            return [torch.cat(results).float().cpu().numpy()]

    def head(self, vectors: Vectors, name: str = "head") -> Vectors:
        head = self.network.get_submodule(name)
        logits: Vectors = head(torch.from_numpy(vectors).to(self.hardware.device)).cpu().numpy()
        return logits

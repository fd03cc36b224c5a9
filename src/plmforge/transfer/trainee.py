"""All that the loop trains: a network for each task on one encoder, and their running average."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from plmforge.nn.network import Network
from plmforge.nn.stand_ins import settle
from plmforge.training.loop import Loop
from plmforge.training.strategy import Accumulate
from plmforge.transfer.few_weights import freeze
from plmforge.transfer.settings import Transfer
from plmforge.transfer.steadying import Steadied


class Trainee(nn.Module):
    def __init__(self, networks: Sequence[Network], settings: Transfer) -> None:
        super().__init__()
        self.settings = settings
        if settings.freezes:
            freeze(networks[0], settings)
        for network in networks:
            network.encoder = networks[0].encoder
        self.live = nn.ModuleList(networks)
        self.average = copy.deepcopy(self.live if settings.average else nn.ModuleList())
        self.average.requires_grad_(False)

    def train(self, mode: bool = True) -> Trainee:
        super().train(mode).average.eval()
        if self.settings.features and not (self.settings.lora or self.settings.adapters):
            self.live[0].get_submodule("encoder").eval()
        return self

    @property
    def judged(self) -> list[Network]:
        """The networks that are scored and saved."""
        kept = self.settings.average and self.settings.average.kept
        return [n for n in (self.average if kept else self.live) if isinstance(n, Network)]

    def strategy(self, pass_tokens: int) -> Accumulate:
        settings = self.settings
        if not (settings.freelb or settings.smoothness or settings.average):
            return Accumulate(self, pass_tokens)
        return Steadied(
            self, pass_tokens, settings, dict(zip(self.live, self.average, strict=False))
        )

    def update_average(self, loop: Loop, memory: float | None = None) -> None:
        if not self.settings.average:
            return
        masters = loop.optimizer.weights()
        share = 1 - (self.settings.average.memory if memory is None else memory)
        for name, weight in self.live.named_parameters():
            if weight.requires_grad:
                average = masters[f"average.{name}"].lerp_(masters[f"live.{name}"], share)
                loop.optimizer.assign(f"average.{name}", average)

    def settled(self, weights: Mapping[str, Tensor]) -> list[Network]:
        """Ordinary networks in fp32, with these weights."""
        self.float().eval().load_state_dict(weights, strict=False)
        for network in self.judged:
            network.compute_in(torch.float32)
            settle(network)
        return self.judged

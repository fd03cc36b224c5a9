"""Records a module's passes as CUDA graphs. A short pass takes longer to launch than to run."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

MOST_RECORDINGS = 96


@dataclass
class _Recording:
    inputs: list[Tensor]
    output: Tensor
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph | None = None
    upstream: Tensor | None = None
    input_grad: Tensor | None = None


class _Turn:
    """Lives while a recorded pass waits for its backward pass."""


class Recorder:
    """`module(x, *tensors, **fixed)` is differentiable in `x` and in the module's weights.

    All recordings share their memory. So a pass runs unrecorded while another waits for its
    backward pass, or while the weights still hold gradients from one.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._named = module, dict(module.named_parameters())
        self.weights = list(self._named.values())
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._grads: dict[int, Tensor] = {}
        self._waiting: Callable[[], _Turn | None] = lambda: None
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, x: Tensor, *tensors: Tensor, **fixed: Hashable) -> Tensor:
        learners = [w for w in self.weights if w.requires_grad] if torch.is_grad_enabled() else []
        learns = bool(learners) or x.requires_grad
        shapes = tuple(tensor.shape for tensor in (x, *tensors))
        key = shapes, *fixed.values(), learns, *map(id, learners)
        busy = self._waiting() or any(weight.grad is not None for weight in learners)
        if busy or key not in self._recordings:  # A shape that comes once is not worth recording.
            if len(self._recordings) < MOST_RECORDINGS:
                self._recordings.setdefault(key, None)
            result: Tensor = self._module(x, *tensors, **fixed)
            return result
        recording = self._recordings[key] or self._record([x, *tensors], fixed, learners, learns)
        self._recordings[key] = recording
        for source, target in zip((x, *tensors), recording.inputs, strict=True):
            target.data.copy_(source.data)
        recording.forward.replay()
        if not learns:
            return recording.output.clone()
        self._waiting = weakref.ref(turn := _Turn())
        grads = [self._grads[id(weight)] for weight in learners]
        replayed: Tensor = _Replayed.apply((recording, turn, grads), x, *learners)
        return replayed

    def _record(
        self, inputs: Sequence[Tensor], fixed: dict[str, Any], learners: list[Any], learns: bool
    ) -> _Recording:
        x, *rest = (tensor.detach().clone() for tensor in inputs)
        x.requires_grad_(learns)
        # The weights' own autograd nodes belong to the main stream, which a recording cannot use.
        twins: dict[str, Tensor] = {
            name: nn.Parameter(w.data, w.requires_grad) for name, w in self._named.items()
        }
        wanted = [x, *(twin for twin in twins.values() if twin.requires_grad)]
        for weight in learners:
            if id(weight) not in self._grads:
                self._grads[id(weight)] = torch.empty_like(weight)
        upstream = torch.zeros_like(x)

        def forward() -> Tensor:
            result: Tensor = torch.func.functional_call(self._module, twins, (x, *rest), fixed)
            return result

        def backward(output: Tensor) -> Tensor:
            first, *others = torch.autograd.grad(output, wanted, upstream, materialize_grads=True)
            if learners:
                torch._foreach_copy_([self._grads[id(weight)] for weight in learners], others)
            return first

        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # The libraries must have set up their memory for this stream.
            backward(forward()) if learns else forward()
            graph, output = self._captured(forward)
            recording = _Recording([x, *rest], output.detach(), graph, upstream=upstream)
            if learns:
                recording.backward, recording.input_grad = self._captured(lambda: backward(output))
        torch.cuda.current_stream().wait_stream(self._stream)
        return recording

    def _captured(self, work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # `torch.cuda.graph` would also collect garbage and empty the cache, each time.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[_Recording, _Turn, list[Tensor]], *_: Tensor) -> Tensor:
        ctx.state = state
        return state[0].output.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (recording, _, grads), ctx.state = ctx.state, None
        recording.upstream.copy_(upstream)
        recording.backward.replay()
        return None, recording.input_grad.clone(), *(grad.detach() for grad in grads)

"""ONNX Runtime, set up for our graphs, and kept from reporting its use to anyone."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when the library loads.

import onnxruntime

onnxruntime.disable_telemetry_events()


class Session:
    """A graph with its weights. Several threads may run it at once."""

    def __init__(
        self, graph: bytes | Path, arrays: Mapping[str, NDArray[Any]], threads: int
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Shapes change with every pass, so a plan of memory for each would only pile up.
        options.enable_mem_pattern = False
        # Threads that spin between calls would take the cores from the tokenizer.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # The runtime reads the arrays in place, so they must live as long as it does.
        self._values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in arrays.values()]
        if arrays:
            options.add_external_initializers(list(arrays), self._values)
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __call__(self, **inputs: NDArray[Any]) -> NDArray[Any]:
        """The graph's first output."""
        result: NDArray[Any] = self._session.run(None, inputs)[0]
        return result

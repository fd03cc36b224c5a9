"""Chooses the device, the precision and the threads from what the machine has."""

import ctypes
import platform
from dataclasses import dataclass

import torch

from plmforge.support.cores import thread_count
from plmforge.support.errors import unknown

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    threads: int

    @property
    def pass_tokens(self) -> int:
        """Tokens in one pass. A CPU gains nothing from more than its caches hold."""
        return {"cpu": 2048, "mps": 4096}.get(self.device.type, 65536)

    def __str__(self) -> str:
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        return f"{self.device}, {precision}, {self.threads} threads"


def set_up(device: str = "auto", precision: str = "auto", threads: int | None = None) -> Hardware:
    if precision != "auto" and precision not in PRECISIONS:
        raise unknown("precision", precision, ["auto", *PRECISIONS])
    threads = thread_count(threads)
    chosen = _find_device(device)
    torch.set_num_threads(threads)
    _keep_freed_memory()
    fastest = torch.bfloat16 if has_fast_bf16(chosen) else torch.float32
    return Hardware(chosen, PRECISIONS.get(precision, fastest), threads)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are ten times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return False


def _find_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["cuda"] * bool(present) + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name != "auto" and name not in present:
        raise unknown("usable device", name, ["auto", *present])
    return torch.device(present[0] if name == "auto" else name)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's buffers to the kernel and faulting them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, (2 << 30) - 1)

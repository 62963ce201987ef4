"""What depends on the device: precision, tile sizes, memory, and seeded randomness."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import psutil
import torch
from torch import Tensor

from tl_circuits.core.errors import CircuitsError, MemoryShortage, check_choice, check_count, first_line

CPU = torch.device("cpu")

DtypeName = Literal["float32", "float64", "float16", "bfloat16"]

CPU_TILE, GPU_TILE = 2**21, 2**25  # How many numbers are worked on at a time.


def choose_device(device: str | torch.device | None) -> torch.device:
    """The named device, or a CUDA GPU if there is one. MPS is used only when named."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = first_line(error).split(". ")[0]
        raise CircuitsError(f"Device {str(device)!r} cannot be used ({reason}). Try 'cpu'.") from None
    return torch.device(device)


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, get_args(DtypeName))
    return getattr(torch, name)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The working precision, which analyses compute in: never less than float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in probes)


def tiles(count: int, width: int, device: torch.device) -> Iterator[slice]:
    """Slices of `count` rows, `width` numbers each: large enough to keep the device busy, and no larger."""
    n_numbers = CPU_TILE if device.type == "cpu" else GPU_TILE
    rows = max(1, n_numbers // max(width, 1))
    return (slice(start, min(start + rows, count)) for start in range(0, count, rows))


def pass_size(device: torch.device) -> tuple[int, int]:
    """The fewest tokens that keep the device busy in a forward pass, and the most numbers that one should hold."""
    tile = CPU_TILE if device.type == "cpu" else GPU_TILE
    return tile // 2**15, 64 * tile


def vocabulary_tiles(count: int, d_vocab: int, device: torch.device) -> list[slice]:
    """Tiles of rows of logits. With too few rows, a product would spend its time reading `W_U`."""
    return list(tiles(count, min(d_vocab, 2**14), device))


def _free_memory() -> int:
    """What this process may still take: a container or `ulimit -v` can allow less than the machine has."""
    free, process = psutil.virtual_memory().available, psutil.Process()
    if hasattr(psutil, "RLIMIT_AS"):
        for kind, used in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            limit = process.rlimit(kind)[0]
            if limit != psutil.RLIM_INFINITY:
                free = min(free, limit - getattr(process.memory_info(), used))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # No container, or "max".
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()) - process.memory_info().rss)
    return max(free, 0)


def check_fits(what: str, n_bytes: int, device: torch.device, remedy: str) -> None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = _free_memory()
    if n_bytes > free:
        raise MemoryShortage(
            f"{what} needs about {n_bytes / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB free. {remedy}"
        )


def factorise(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """Apply a matrix factorisation, on the CPU where the device has none."""
    if matrices.device.type == "mps":
        return function(matrices.cpu()).to(matrices.device)
    return function(matrices)


def generator(seed: int) -> torch.Generator:
    """A private generator. It is on the CPU so that one seed means the same on every device."""
    check_count("seed", seed, minimum=0)
    return torch.Generator(device=CPU).manual_seed(int(seed))


def gaussian(shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=random, device=CPU, dtype=torch.float32)

"""What depends on the device: precision, and seeded randomness."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor

from tl_circuits.core.errors import CircuitsError, check_choice, check_count, first_line

CPU = torch.device("cpu")

DtypeName = Literal["float32", "float64", "float16", "bfloat16"]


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


def read_flags(flags: list[Tensor]) -> list[bool]:
    """All at once, so that a GPU is waited for only once."""
    return torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []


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

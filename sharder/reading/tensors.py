"""Batches as numpy arrays or torch tensors. torch is imported only for a caller who asks for a device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sharder.errors import SharderError, UsageError


def mover(device: Any) -> Callable[[Any], Any]:
    if device is None:
        return lambda array: array
    try:
        import torch
    except ImportError:
        raise SharderError(
            f"device={device!r} needs torch. Install it, or leave device out for numpy arrays."
        ) from None
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UsageError(f"torch cannot use device={device!r}: {str(error).splitlines()[0]}") from None
    if target.type == "cuda":
        return lambda array: torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    return lambda array: torch.from_numpy(array).to(device)


def document_starts(x: Any, delimiter: int, delimiter_first: bool) -> Any:
    """True where a document, or a row, begins."""
    starts = x == delimiter
    if not delimiter_first:
        starts = np.roll(starts, 1, -1) if isinstance(x, np.ndarray) else starts.roll(1, -1)
    starts[..., 0] = True
    return starts


def positions(starts: Any) -> Any:
    if isinstance(starts, np.ndarray):
        places = np.arange(starts.shape[-1], dtype=np.int64)
        return places - np.maximum.accumulate(places * starts, axis=-1)
    import torch

    columns = torch.arange(starts.shape[-1], device=starts.device)
    return columns - (columns * starts).cummax(-1).values


def cu_seqlens(starts: Any) -> Any:
    if isinstance(starts, np.ndarray):
        return np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
    import torch

    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()

"""Handle batches as numpy arrays or as torch tensors. torch is imported only if the caller needs it."""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sharder.errors import SharderError, UsageError

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "NDArray[np.generic] | torch.Tensor"
Batch = tuple[Array, Array]
Device: TypeAlias = "str | int | torch.device | None"  # None means that batches are numpy arrays.


def import_torch(purpose: str) -> ModuleType:
    """Import torch and return it. If it is not installed, raise an error that says that `purpose` needs it."""
    is_first_import = "torch" not in sys.modules
    try:
        torch = import_module("torch")
    except ImportError:
        raise SharderError(
            f"{purpose} needs torch. Install torch, or read numpy arrays with next(loader) and no device."
        ) from None
    if is_first_import:
        # Importing torch leaves a reference cycle that keeps every frame on the stack alive. Those frames refer to the
        # loader, so a deleted loader would keep its lease and its open files.
        gc.collect()
    return torch


def device_type(device: Device) -> str:
    """Check that torch can use the device, and return its type, such as "cpu" or "cuda"."""
    if device is None:
        return "cpu"
    try:
        return str(import_torch(f"device={device!r}").empty(0, device=device).device.type)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UsageError(f"torch cannot use device={device!r}: {str(error).splitlines()[0]}") from None


def move(array: NDArray[np.int64], device: Device, is_cuda: bool) -> Array:
    """Return the array as a tensor on the device. If the device is None, return the array itself."""
    if device is None:
        return array
    import torch

    if is_cuda:
        return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    return torch.from_numpy(array).to(device)


def as_ids(x: "ArrayLike | torch.Tensor") -> Array:
    """Validate rows of token ids. Return a tensor unchanged, and convert anything else to a numpy array."""
    torch = sys.modules.get("torch")
    try:
        ids = x if torch and isinstance(x, torch.Tensor) else np.asarray(x)
    except ValueError:  # The rows have different lengths.
        ids = np.empty(0)
    is_text = isinstance(ids, np.ndarray) and ids.dtype.kind not in "iuf"
    if is_text or not ids.shape or not ids.shape[-1]:
        raise UsageError(f"x must be a row of token ids, or several rows of the same length; got {x!r:.60}.")
    return ids


def document_starts(x: Array, delimiter: int, delimiter_first: bool) -> Array:
    """Return a mask that is true where a document or a row starts."""
    starts = x == delimiter
    if not delimiter_first:
        starts = np.roll(starts, 1, -1) if isinstance(x, np.ndarray) else starts.roll(1, -1)
    starts[..., 0] = True
    return starts


def positions(starts: Array) -> Array:
    """Return each token's distance from the start of its document, given a mask of the starts."""
    if isinstance(starts, np.ndarray):
        places = np.arange(starts.shape[-1], dtype=np.int64)
        return places - np.maximum.accumulate(np.where(starts, places, 0), axis=-1)
    import torch

    columns = torch.arange(starts.shape[-1], device=starts.device)
    return columns - (columns * starts).cummax(-1).values


def cu_seqlens(starts: Array, size: int | None) -> Array:
    """Return the offsets of the true values in the flattened mask, followed by the mask's total size.

    If `size` is given, pad the result to that size by repeating its last entry. The padding describes empty documents.
    """
    if isinstance(starts, np.ndarray):
        found = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
        return np.pad(found, (0, _num_to_add(len(found), size)), mode="edge")
    import torch

    if size is None:  # The length of the result depends on the ids, so the CPU has to wait for the device here.
        return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()
    counts = starts.flatten().cumsum(0)
    if counts.device.type in ("cpu", "mps"):
        _num_to_add(int(counts[-1]) + 1, size)
    else:  # The device does the check asynchronously, and a later operation raises the error.
        torch._assert_async(counts[-1] < size, f"A batch has too many documents for cu_seqlens(size={size}).")
    return torch.searchsorted(counts, torch.arange(1, size + 1, device=counts.device), out_int32=True)


def _num_to_add(length: int, size: int | None) -> int:
    """Return how many entries pad `length` to `size`. Raise if `size` is too small."""
    if size is None:
        return 0
    if length > size:
        raise UsageError(
            f"This batch has {length - 1:,} documents, so cu_seqlens needs a size of at least {length:,}; got "
            f"size={size}. Pass a larger size, and allow for batches with even more documents."
        )
    return size - length

"""Noticing every edit to a weight, however it is made, without reading the weight.

A tensor's version misses an edit through `.data`, through NumPy or under `inference_mode`. But all of those must ask
the storage for an address to write to, and a storage that is marked copy-on-write loses its mark when it is asked. With
no second owner, nothing is ever copied.
"""

import ctypes
import threading

import torch
from torch import Tensor

from heedful._frameworks.torch import private

_KEY = "_heedful_edits"
_marking = threading.Lock()


class Edits(ctypes.c_int64):
    """How often a storage has been found without its mark."""


def _take_over(weight: Tensor) -> None:
    """Memory that another owns, such as a mapped file's, takes no mark. So the weight gets its own."""
    old = weight.untyped_storage()
    new = torch.UntypedStorage(old.nbytes(), device="cpu").copy_(old)
    if private.has_other_tensors(old):  # an array of NumPy's may still point into it
        vars(old)["_heedful_former"] = new
    private.swap_memory(weight, new)


def is_watched_by(weight: Tensor, edits: Edits) -> bool:
    """And has not been edited since those were counted."""
    is_dense = weight.layout is torch.strided and weight.is_cpu
    return is_dense and private.is_marked(weight) and vars(weight.untyped_storage()).get(_KEY) is edits


def edits_of(weight: Tensor) -> Edits | None:
    """Of plain memory on the CPU. None if another process or a NumPy array could edit it unseen."""
    with _marking:
        storage = weight.untyped_storage()
        if private.is_marked(weight) and _KEY in vars(storage):
            return vars(storage)[_KEY]
        if storage.is_shared() or not private.CAN_MARK:
            return None
        is_exposed = not storage.resizable() and private.has_other_tensors(storage)  # as after `numpy()`
        if not private.mark(weight):
            _take_over(weight)
            storage, is_exposed = weight.untyped_storage(), not private.mark(weight)
        if is_exposed:
            vars(storage).pop(_KEY, Edits()).value += 1
            storage.data_ptr()  # which takes the mark off
            return None
        edits = vars(storage).setdefault(_KEY, Edits())
        edits.value += 1
        return edits

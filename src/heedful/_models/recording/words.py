"""Seeing in a microsecond that none of some hundred objects has been changed, by comparing words of their memory.

Which words show a change is found by making one, so nothing here knows CPython's or PyTorch's layout. Where a kind of
change shows in none, as for a dict from Python 3.14 on, `layouts` is None, and callers ask the objects themselves.
"""

import array
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heedful._cpu.runtime.kernel import load_ir
from heedful._frameworks.torch import private

INLINE_RANK = 5  # a tensor with more axes keeps its sizes outside its record
_TENSOR_BYTES, _STORAGE_BYTES = 192, 64  # of PyTorch's own records; each is at least so large
_BEFORE_AN_INSTANCE = -32, -24  # before the garbage collector's words, CPython keeps the way to its attributes
# `pairs` has an address and a word for each check, and ends with a null address.
_FIRST_CHANGED = """
define i64 @first_changed(ptr %pairs) {
start:
  br label %next
next:
  %index = phi i64 [0, %start], [%following, %check]
  %pair = getelementptr {ptr, i64}, ptr %pairs, i64 %index
  %address = load ptr, ptr %pair
  %is_end = icmp eq ptr %address, null
  br i1 %is_end, label %none, label %check
check:
  %place = getelementptr i64, ptr %pair, i64 1
  %expected = load i64, ptr %place
  %found = load i64, ptr %address
  %following = add i64 %index, 1
  %is_same = icmp eq i64 %found, %expected
  br i1 %is_same, label %next, label %changed
changed:
  ret i64 %index
none:
  ret i64 -1
}"""


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _moved_by(address: int, offsets: Sequence[int], *changes: Callable[[], Any]) -> list[int]:
    """The offsets of the words that the changes move; none unless each moves some."""
    found: set[int] = set()
    for change in changes:
        before = [_word(address + offset) for offset in offsets]
        change()
        if not (
            moved := {offset for offset, word in zip(offsets, before, strict=True) if _word(address + offset) != word}
        ):
            return []
        found |= moved
    return sorted(found)


def _holding(address: int, size: int, value: int) -> list[int]:
    return [offset for offset in range(0, size, 8) if _word(address + offset) == value][:1]


def _after_count(value: Any) -> range:
    """An object's words, but for its count of references."""
    return range(object.__basicsize__ - 8, type(value).__basicsize__, 8)


class Layouts(NamedTuple):
    table: list[int]
    cell: list[int]
    empty_list: list[int]
    function: list[int]
    module: list[int]  # its class, and which dict it has
    tensor: list[int]  # in the Python object, the address of PyTorch's record
    tensor_record: list[int]
    storage_record: list[int]
    mark: list[int]  # in a storage's record, whether it is copy-on-write


def _of_python() -> list[list[int]]:
    table, cell, function, module = {"": 0}, CellType(0), FunctionType(_word.__code__, {}), nn.Module()
    other, _ = type("Other", (nn.Module,), {}), vars(module)
    empty: list[int] = []
    of_module = *_BEFORE_AN_INSTANCE, object.__basicsize__ - 8

    def setting(target: Any, **values: Any) -> list[Callable[[], None]]:
        return [functools.partial(object.__setattr__, target, *pair) for pair in values.items()]

    return [
        _moved_by(id(table), _after_count(table), lambda: table.update({"": 1})),
        _moved_by(id(cell), _after_count(cell), *setting(cell, cell_contents=1)),
        _moved_by(id(empty), _after_count(empty), lambda: empty.append(0)),
        _moved_by(
            id(function), _after_count(function), *setting(function, __code__=_holding.__code__, __defaults__=(0,))
        ),
        _moved_by(id(module), of_module, *setting(module, __dict__={}, __class__=other)),
    ]


def _of_pytorch() -> list[list[int]]:
    x, other = (
        torch.empty(2, device="cpu"),
        torch.empty(1024, dtype=torch.int8, device="cpu")[1:].as_strided([3] * 5, [7] * 5),
    )
    x.data = torch.empty([2] * 5, device="cpu")
    record, storage = private.address_of_record(x), x.untyped_storage()
    return [
        _holding(id(x), Tensor.__basicsize__, record),
        _moved_by(record, range(16, _TENSOR_BYTES, 8), lambda: setattr(x, "data", other)),
        _holding(private.address_of_record(storage), _STORAGE_BYTES, storage.data_ptr()),
        _moved_by(
            private.address_of_record(x.untyped_storage()), range(16, _STORAGE_BYTES, 8), lambda: private.mark(x)
        ),
    ]


@functools.cache
def layouts() -> Layouts | None:
    if sys.implementation.name != "cpython" or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    with torch.inference_mode(False), private.without_function_modes():
        found = Layouts(*_of_python(), *_of_pytorch())
    return found if all(found) else None


@functools.cache
def _first_changed() -> Callable[[int], int]:
    """It keeps the interpreter's lock, so that no object can die while it reads."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(load_ir(_FIRST_CHANGED, "first_changed"))


def words_at(addresses: Iterable[int], offsets: list[int]) -> list[int]:
    return [address + offset for address in addresses for offset in offsets]


def of_tensors(tensors: Sequence[Tensor], storages: Sequence[Any], found: Layouts) -> list[int]:
    """The words that show where their values lie. Whoever compares them knows that the tensors are alive."""
    addresses = words_at(map(id, tensors), found.tensor)
    addresses += words_at(map(private.address_of_record, tensors), found.tensor_record)
    return addresses + words_at(map(private.address_of_record, storages), found.storage_record)


def of_mark(tensor: Tensor, found: Layouts) -> list[int]:
    return words_at([private.address_of_record(tensor.untyped_storage())], found.mark)


class Words:
    """They are compared in order, up to the first that differs. So an earlier one vouches for a later one's memory."""

    def __init__(self, addresses: list[int]) -> None:
        self._pairs = array.array("q", [each for address in addresses for each in (address, _word(address))] + [0])
        self.first_changed = functools.partial(_first_changed(), self._pairs.buffer_info()[0])  # its index, or -1
        self.spoil = functools.partial(_spoil, self._pairs)

    def accept(self, index: int) -> None:
        self._pairs[2 * index + 1] = _word(self._pairs[2 * index])


def _spoil(pairs: "array.array[int]") -> None:
    """Make the first check one that fails."""
    pairs[0], pairs[1] = pairs.buffer_info()[0], 0

"""One call of a recorded layer, bound for the kernels. A stack's layers mostly share their arguments, and this work."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.recording.arguments import Arguments
from heedful._models.recording.attention import Attended
from heedful._models.recording.record import Recording
from heedful._models.recording.recorder import SideRows, Sizes
from heedful._models.recording.sides import Misfit, Scope, Side, mapped
from heedful._models.recording.symbols import FLOATS
from heedful._models.running.masks import Seen, seen_in_batch, seen_under
from heedful._models.running.packing import Packing
from heedful._models.running.padding import keeps_padding, kept_positions
from heedful._models.running.prefixes import Prefixes, find_prefixes
from heedful._models.running.slots import Filled, Need, Slot
from heedful._ops.transformer.cpu.attending import Attending
from heedful._ops.transformer.cpu.stack import LayerCall
from heedful._ops.transformer.spec import GIVEN_KEYS


class Bound(NamedTuple):
    """What a launch needs of a layer, but for its input, outputs, weights and slots."""

    packing: Packing
    layer: LayerCall
    words: list["array.array[int]"]  # before each slot's, and after the last one's
    rows: list[Any]  # each slot's
    in_python: list[Any]  # for each attention: None, or the function that takes its kernel's place
    is_encoder: bool
    needs: list[Need]  # each attention's
    prefixes: Prefixes | None


def broadcasting(tensor: Tensor | None) -> list[int]:
    """Its address and strides, as if it were expanded."""
    if tensor is None:
        return []
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [tensor.data_ptr(), *strides]


def as_rows(tensor: Tensor, dims: Sequence[int | None]) -> Tensor:
    """(batch or 1, length or 1, features), from a tensor that has the first two at `dims`, or lacks them."""
    if tensor.ndim == 3 and dims == (0, 1):
        return tensor
    own = [dim for dim in dims if dim is not None]
    return tensor.movedim(own, list(range(len(own)))).reshape(*[1 if x is None else tensor.shape[x] for x in dims], -1)


class Call:
    """`keeps` overrides the layers' choice of padding."""

    def __init__(self, arguments: Arguments, takes_cache: bool, keeps: bool | None = None) -> None:
        self.arguments, self.takes_cache, self._keeps = arguments, takes_cache, keeps
        self.held: list[Any] = []  # what the frame points into
        self._known: dict[Any, Any] = {}
        self.precedents: dict[Any, Bound] = {}  # by their recordings' kinds
        self.last_scope: tuple[Recording, Scope] | None = None
        self._all_tokens = Packing(arguments.batch, arguments.length, None, False)

    def scope(self, recording: Recording) -> Scope:
        if self.last_scope is None or self.last_scope[0] is not recording:
            sizes = Sizes(self.arguments, recording.finders)
            self.last_scope = recording, Scope(sizes, self.arguments.leaves, recording.guard)
        return self.last_scope[1]

    def meets(self, recording: Recording) -> bool:
        scope = self.scope(recording)
        return all(question(scope) == answer for question, answer in recording.conditions)

    def value(self, recording: Recording, side: Side) -> Any:
        if side.argument is None:
            return self.scope(recording).value(side)
        return self.arguments.leaves[side.argument]

    def with_sides(self, recording: Recording) -> Any:
        """Its results, but for those that the kernels write."""
        return mapped(lambda x: self.value(recording, x) if type(x) is Side else x, recording.results)

    def _readable(self, *tensors: Tensor | None) -> None:
        for x in tensors:
            if x is not None:
                if not is_cpu_memory(x) or arrays.requires_gradient(x):
                    raise Misfit("an input of it needs gradients, or is not plain memory on the CPU")
                self.held.append(x.untyped_storage())

    def _rows(self, recording: Recording, rows: SideRows) -> list[int]:
        key = rows.side.argument, rows.dims
        if (words := self._known.get(key)) is None:
            tensor = as_rows(self.value(recording, rows.side), rows.dims).to(rows.dtype)
            self._readable(tensor)
            words = broadcasting(tensor)
            if rows.side.argument is not None:
                self._known[key] = words
        return words

    def seen(self, recording: Recording, attended: Attended, module: nn.Module) -> tuple[Seen, Packing]:
        """And the tokens to compute, if this attention is the one that decides them."""
        decides = attended is recording.deciding
        key = attended.shared_as and (attended.shared_as, decides and (keeps_padding(module),))
        if (found := self._known.get(key)) is None:
            terms = [self.value(recording, term) for term in attended.sight.terms]
            sinks = self.value(recording, attended.sight.sinks) if attended.sight.sinks else None
            is_in_batch = attended.cache is not None and attended.cache.is_paged
            seen = (
                seen_in_batch(terms, sinks)
                if is_in_batch
                else seen_under(attended.sight, terms, self.arguments.length, sinks)
            )
            packing = self._packing(seen, module) if decides else self._all_tokens
            if seen.is_blind and not (self.takes_cache and packing.skips_all_padding):
                seen, packing = seen.averaging(), self._all_tokens
            found = seen, packing
            if key:
                self._known[key] = found
        return found

    def _packing(self, seen: Seen, module: nn.Module) -> Packing:
        """A rule keeps it, since a checkpoint's repeat must find the same."""
        (batch, length), rule, is_causal = (self.arguments.batch, self.arguments.length), seen.rule, seen.window[1] == 0
        is_own = (
            seen.key_mask is not None
            and not seen.earlier_keys
            and (rule is not None or seen.key_mask.shape[3] == length)
        )
        if not is_own:
            return self._all_tokens
        if keeps_padding(module) and self._keeps is None:
            return self._all_tokens
        if (packing := None if rule is None else rule.packing) is None:
            real, config = seen.key_mask[:, 0, 0, :length], None if rule is None else rule.config  # type: ignore[index]
            keeps = (
                kept_positions(module, real, config, is_causal and self.takes_cache)
                if self._keeps is None
                else self._keeps
            )
            packing = Packing(batch, length, real, is_causal, keeps)
            if rule is not None:
                rule.packing = packing
        return packing

    def _given(self, recording: Recording, attended: Attended) -> Slot:
        keys, values = map(self.scope(recording).value, attended.given or ())
        spec, shape, dtype = attended.spec, keys.shape, keys.dtype
        rows = shape[2]
        leading = self.arguments.batch, spec.kv_heads, rows
        fits = shape == (*leading, spec.dim) and values.shape == (*leading, spec.value_dim)
        if not (fits and rows and dtype == values.dtype and dtype in FLOATS):
            raise Misfit("the keys that it was given do not fit its queries")
        self._readable(keys, values)
        return Slot(
            (*TENSORS.place_of(keys), *TENSORS.place_of(values)), None, Filled(0, rows, arrays.DTYPE_NAMES[dtype])
        )

    def _told(self, attended: Attended, seen: Seen, packing: Packing, slot: Slot | None) -> tuple[Attending, list[int]]:
        (batch, length), spec, words = (self.arguments.batch, self.arguments.length), attended.spec, list[int]()
        keys, key_mask, paged, (start, filled, dtype, is_static, paging) = (
            length,
            seen.key_mask,
            None,
            slot.rows if slot else Filled(),
        )
        if slot is not None:
            keys = filled - start + length * (spec.keys != GIVEN_KEYS)
        elif packing.kept is not None:
            key_mask = packing.places.key_mask
        seen.check(batch, spec.heads, length, keys, is_static)
        if paging is not None:  # it knows the padding
            (paged, words), keys, key_mask = paging.told(spec.heads // spec.kv_heads), paging.keys, None
            self.held.append(paging)
        elif slot is not None:
            self.held.append(rows := array.array("q", (filled, start, start + keys)))
            words = [rows.buffer_info()[0], 0, 0, 0, rows.buffer_info()[0] + 8, 1]
        self._readable(*(tensors := (key_mask, seen.mask, seen.bias, seen.sinks)))
        bias = None if seen.bias is None else arrays.dtype_name(seen.bias)
        told = Attending(seen.window, key_mask is not None, seen.mask is not None, bias, seen.sinks is not None)
        told = told if slot is None else told._replace(keys=1 << keys.bit_length(), keys_dtype=dtype, paged=paged)
        return told._replace(may_use_int8=attended.in_int8), words + [word for x in tensors for word in broadcasting(x)]

    def _padding_if_shared(self, recording: Recording, module: nn.Module) -> tuple[list[int], bool] | None:
        """Each sample's, and whether it is skipped; if the layer could share prefixes."""
        attended = recording.deciding
        if attended is None or attended.cache is None or len(recording.attentions) > 1 or recording.lends_keys:
            return None
        seen, packing = self.seen(recording, attended, module)
        pads = None if seen.earlier_keys else seen.left_padding(self.arguments.batch, self.arguments.length)
        return (pads, packing.kept is not None) if pads and attended.cache.may_share(self.arguments) else None

    def _may_share(self, recording: Recording, module: nn.Module, prefixes: Prefixes) -> bool:
        found = self._padding_if_shared(recording, module)
        if found is None or found[0] != (prefixes.skipped if found[1] else prefixes.hidden):
            return False
        sides = (as_rows(self.value(recording, rows.side), rows.dims) for rows in recording.rows.values())
        return recording.attentions[0].in_int8 == prefixes.is_coded and all(map(prefixes.hold_for, sides))

    def prefixes_in(self, x: Tensor, recording: Recording, module: nn.Module) -> Prefixes | None:
        """For a layer that starts a stack."""
        if self.arguments.batch == 1 or self.arguments.length == 1 or self.arguments.is_length_first or x.ndim != 3:
            return None
        found = self._padding_if_shared(recording, module)
        return found and find_prefixes(x, *found, recording.attentions[0].in_int8)

    def _slot(self, recording: Recording, attended: Attended, need: Need) -> Slot | None:
        if attended.cache:
            return attended.cache.reserve(self.arguments, need)
        return self._given(recording, attended) if attended.given else None

    def slots_like(self, like: Bound, recording: Recording) -> list[Slot] | None:
        """For a layer of the same kind as an earlier one; None if its cache has other rows."""
        if like.prefixes and not recording.attentions[0].cache.may_share(self.arguments):  # type: ignore[union-attr]
            return None
        slots: list[Slot] = []
        for index, attended in enumerate(recording.attentions):
            if slot := self._slot(recording, attended, like.needs[index]):
                if slot.rows != like.rows[len(slots)]:
                    return None
                slots.append(slot)
        return slots

    def bound(self, recording: Recording, module: nn.Module, prefixes: Prefixes | None) -> tuple[Bound, list[Slot]]:
        """With the prefixes, if it shares them. It raises Misfit, and then leaves what each cache holds as it was."""
        like = self.precedents.get(recording.kind)
        if like is not None and like.prefixes is prefixes and (slots := self.slots_like(like, recording)) is not None:
            return like, slots
        shares = prefixes is not None and self._may_share(recording, module, prefixes)
        bound, slots = self._bound_afresh(recording, module, prefixes if shares else None)
        if recording.kind is not None:
            self.precedents[recording.kind] = bound
        return bound, slots

    def _bound_afresh(
        self, recording: Recording, module: nn.Module, prefixes: Prefixes | None
    ) -> tuple[Bound, list[Slot]]:
        packing = self.seen(recording, recording.deciding, module)[1] if recording.deciding else self._all_tokens
        packing = prefixes.packing if prefixes else packing
        words = [[word for rows in recording.rows.values() for word in self._rows(recording, rows)]]
        slots, attending, needs = [reserve(self.arguments) for _, _, reserve in recording.states.values()], [], []
        words += [[] for _ in slots]
        for attended in recording.attentions:
            seen = self.seen(recording, attended, module)[0]
            if attended.spec.far and (seen.rule is None or seen.window[1] != 0):
                raise Misfit("its linearized attention has another mask than a causal one")
            needs.append(Need(seen, packing.kept is not None, attended.in_int8 and not recording.lends_keys, prefixes))
            if slot := self._slot(recording, attended, needs[-1]):
                slots.append(slot)
                words.append([])
            key = (
                id(seen),
                attended.spec.heads,
                attended.spec.kv_heads,
                attended.spec.keys,
                attended.in_int8,
                slot and slot.rows,
            )
            if (told := self._known.get(key)) is None:
                told = self._known[key] = *self._told(attended, seen, packing, slot), seen
            attending.append(told[0])
            words[-1] += told[1]
        in_python = [each.in_python and self.value(recording, each.in_python) for each in recording.attentions]
        for effect in recording.effects:
            self.value(recording, effect)
        layer, is_encoder = recording.binding.call_for(tuple(attending)), attending and attending[0].window[1] != 0
        rows, frames = [slot.rows for slot in slots], [array.array("q", each) for each in words]
        return Bound(packing, layer, frames, rows, in_python, bool(is_encoder and not slots), needs, prefixes), slots

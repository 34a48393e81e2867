"""Noticing that anything which a recording read has changed.

A guard checks that none of the objects of a walk has been touched. If one has, it compares a new walk's description. It
holds no module and no tensor.
"""

import functools
import gc
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from heedful._frameworks.torch import private
from heedful._models.recording import words
from heedful._models.recording.walk import Reads, Walk
from heedful._models.weights.tensors import PackedWeight

_code_of, _defaults_of = map(operator.attrgetter, ("__code__", "__defaults__"))


class _Namespace:
    """A script's globals change all the time, but mostly not those that count."""

    def __init__(self, table: dict[str, Any], names: set[str]) -> None:
        self.table, self._names = table, names
        self._ids = self._current_ids()
        # Held, so that no other gets their ids. A tensor or a module that did would be noticed in other ways.
        self._values = [x for x in map(table.get, table.keys() & names) if not isinstance(x, Tensor | nn.Module)]

    def _current_ids(self) -> dict[str, int]:
        return {name: id(self.table.get(name)) for name in self.table.keys() & self._names}

    def is_same(self) -> bool:
        return self._current_ids() == self._ids


class _Settings:
    """A table of plain settings. Transformers changes a config's for the length of each call, and always alike."""

    def __init__(self, table: dict[Any, Any]) -> None:
        self.table, self._entries = table, [*table, *table.values()]

    def is_same(self) -> bool:
        return _are_same([*self.table, *self.table.values()], self._entries)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _place_of(x: Tensor) -> tuple[Any, ...]:
    address = None if type(x) is PackedWeight else private.address_to_read(x)
    return id(x.untyped_storage()), address, x.dtype, x.shape, x.stride()


def _call_each(functions: Iterable[Callable[[], None]], reference: Any) -> None:
    for function in functions:
        function()


class _Watched:
    """A walk's objects, as they were then."""

    def __init__(self, walk: Walk, reads: Reads, places: list[tuple[Any, Any]]) -> None:
        self._holders, self._keys = [table for table, _ in places], [key for _, key in places]  # of the weights
        self._reads, self._containers = reads, walk.containers
        self._tables, self._cells, self._functions = walk.tables, walk.cells, walk.functions
        self._namespaces: list[_Namespace | _Settings] = [_Namespace(*each) for each in walk.namespaces.values()]
        self._namespaces += map(_Settings, walk.settings)
        # A module that dies takes its weights with it, so its tables must not be held.
        self._on_death: list[Callable[[], None]] = []
        spoils = functools.partial(_call_each, self._on_death)
        lets_go = functools.partial(
            _call_each, (self._holders.clear, self._tables.clear, functools.partial(spoils, None))
        )
        self.modules = [weakref.ref(module, lets_go) for module in walk.modules]
        self.storages = [weakref.ref(weight.untyped_storage(), spoils) for weight in self.weights()]
        self._places = self._current_places()
        self._members, self._fields = self._current_members(), self._current_fields()
        self._versions, self._sizes = self._current_versions(), list(map(len, self._tables))
        self._named_versions = [private.dict_version(each.table) for each in self._namespaces]

    def weights(self) -> list[Tensor]:
        return list(map(operator.getitem, self._holders, self._keys))

    def _current_places(self) -> list[Any]:
        return list(map(_place_of, self.weights()))

    def _current_members(self) -> list[Any]:
        return gc.get_referents(*self._containers) + self._reads.values_of_variables()

    def _current_fields(self) -> list[Any]:
        fields = [*map(_code_of, self._functions), *map(_defaults_of, self._functions)]
        return [*gc.get_referents(*self._cells), *fields, *map(type, map(operator.call, self.modules))]

    def _current_versions(self) -> list[Any]:
        return list(map(private.dict_version, (*map(vars, map(operator.call, self.modules)), *self._tables)))

    def is_untouched(self) -> bool:
        if not (_are_same(self._current_fields(), self._fields) and _are_same(self._current_members(), self._members)):
            return False
        if self._current_versions() != self._versions or list(map(len, self._tables)) != self._sizes:
            return False
        if self._current_places() != self._places:
            return False
        versions = [private.dict_version(each.table) for each in self._namespaces]
        pairs = zip(self._namespaces, versions, self._named_versions, strict=True)
        if versions != self._named_versions and not all(now == then or each.is_same() for each, now, then in pairs):
            return False
        self._named_versions = versions
        return True


class _WatchedByWords(_Watched):
    def __init__(self, walk: Walk, reads: Reads, places: list[tuple[Any, Any]], layouts: words.Layouts) -> None:
        super().__init__(walk, reads, places)
        addresses = words.words_at(map(id, walk.modules), layouts.module)  # these vouch for their dicts
        addresses += words.words_at(map(id, (*map(vars, walk.modules), *walk.tables)), layouts.table)
        self._empty_lists = [x for x in walk.containers if type(x) is list and not x]
        addresses += words.words_at(map(id, self._empty_lists), layouts.empty_list)
        addresses += words.words_at(map(id, walk.cells), layouts.cell)
        addresses += words.words_at(map(id, walk.functions), layouts.function)
        held = [x.untyped_storage() for x in self.weights()]  # another thread may be giving a weight other data
        addresses += words.of_tensors(self.weights(), held, layouts)
        self._first_named, self._words_of_table = len(addresses), len(layouts.table)
        self._words = words.Words(addresses + words.words_at((id(x.table) for x in self._namespaces), layouts.table))
        self._containers = [x for x in walk.containers if not any(x is each for each in self._empty_lists)]
        self._members, self._variables = self._current_members(), [(x.get, x.get(None)) for x in reads.variables]
        self._on_death.append(self._words.spoil)
        if not _are_same(held, [storage() for storage in self.storages]):
            self._words.spoil()

    def is_untouched(self) -> bool:
        """The lists come first, since one may be all that keeps a weight alive."""
        if self._containers and not _are_same(self._current_members(), self._members):
            return False
        for current, value in self._variables:
            if current(None) is not value:
                return False
        while (index := self._words.first_changed()) >= 0:
            number = (index - self._first_named) // self._words_of_table
            if number < 0 or not self._namespaces[number].is_same():
                return False
            self._words.accept(index)
        return True


class Guard:
    def __init__(self, walk: Walk, reads: Reads, weights: list[Tensor], parts: list[nn.Module]) -> None:
        """A weight that the walk did not find is one that the recording itself made."""
        self._reads, self._description = reads, walk.description
        self._weights = [walk.seen.get(id(x), x) for x in weights]
        self._parts = list(map(walk.modules.index, parts))
        self._adopt(walk)

    def _adopt(self, walk: Walk) -> None:
        """`watched` is another object whenever a weight may have moved."""
        layouts, places = words.layouts(), [walk.places[x] if isinstance(x, int) else ([x], 0) for x in self._weights]
        if layouts and all(table[key].ndim <= words.INLINE_RANK for table, key in places):
            self.watched: _Watched = _WatchedByWords(walk, self._reads, places, layouts)
        else:
            self.watched = _Watched(walk, self._reads, places)

    def holds(self, module: nn.Module) -> bool:
        if self.watched.is_untouched():
            return True
        walk = Walk(module, self._reads)
        if walk.description != self._description:
            return False
        self._adopt(walk)
        return True

    @property
    def parts(self) -> list[Any]:
        return [self.watched.modules[index]() for index in self._parts]

    @property
    def weights(self) -> list[Tensor]:
        """As they are now."""
        return self.watched.weights()

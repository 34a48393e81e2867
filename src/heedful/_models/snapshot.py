"""Noticing, in a few microseconds, that anything about a module or its parts has changed."""

import itertools
import operator

import torch
from torch import nn

from heedful._frameworks.torch import private
from heedful._models.patches import memory_of, original_class

_forward_of = operator.attrgetter("forward")


class Snapshot:
    """Of their classes, attributes, children, hooks and parameters; not of what those parameters hold."""

    def __init__(self, parts: list[nn.Module]) -> None:
        memories = [memory_of(part) for part in parts]  # they are not watched, but must not appear later
        self._parts, self._types = parts, list(map(type, parts))
        self._classes = list(dict.fromkeys(map(original_class, parts)))
        self._forwards = list(map(_forward_of, self._classes))
        self._parameter_tables = [table for table in map(private.own_parameters, parts) if table]
        self._parameters = self._current_parameters()
        unwatched = set(map(id, (*memories, *self._parameter_tables)))
        tables = [x for part in parts for x in vars(part).values() if isinstance(x, dict) and id(x) not in unwatched]
        self._empty = [table for table in tables if not table]
        self._tables = [*map(vars, parts), *filter(None, tables)]
        self._contents = list(map(dict, self._tables))
        self._no_hooks = [table for part in parts for table in private.forward_hook_tables(part) if not table]
        self._versioned = [*self._tables, *self._parameter_tables]
        self._versions = list(map(private.dict_version, self._versioned))

    def _current_parameters(self) -> list[nn.Parameter | None]:
        return list(itertools.chain.from_iterable(map(dict.values, self._parameter_tables)))

    def _has_same_contents(self) -> bool:
        parameters = self._current_parameters()
        if len(parameters) != len(self._parameters) or not all(map(operator.is_, parameters, self._parameters)):
            return False
        try:
            return self._tables == self._contents
        except (RuntimeError, ValueError):  # an attribute is now another array, and arrays compare element by element
            return False

    def holds(self) -> bool:
        """Generation asks for each layer and token, and the time goes to touching objects, so this touches few."""
        if any(self._empty if torch.is_grad_enabled() else self._no_hooks):
            return False
        if not all(map(operator.is_, map(type, self._parts), self._types)):
            return False
        if (versions := list(map(private.dict_version, self._versioned))) != self._versions:
            if not self._has_same_contents():
                return False
            self._versions = versions
        return list(map(_forward_of, self._classes)) == self._forwards

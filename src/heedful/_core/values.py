"""Checks of the values in arrays. They run at once where they can, and otherwise wherever the framework allows."""

from collections.abc import Callable

from heedful._core.arrays import Array, Arrays
from heedful._core.checks import Shape

Rule = Callable[..., None]  # (arrays, name, *values, *sizes). It raises a ValueError that names the argument
RULES: dict[str, Rule] = {}  # by name. Exported programs hold these names


def value_rule(rule: Rule) -> Rule:
    RULES[rule.__name__] = rule
    return rule


def checked(arrays: Arrays, result: Array, rule: Rule, name: str, *values: Array, sizes: Shape = ()) -> Array:
    """`result`, once the values have passed the rule. Only a check whose result is used stays in a traced program."""
    if all([arrays.has_values(x) for x in values]):  # noqa: C419
        rule(arrays, name, *values, *sizes)
        return result
    return arrays.checked_when_run(result, rule.__name__, name, values, sizes)

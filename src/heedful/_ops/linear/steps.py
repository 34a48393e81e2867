"""Generation's calls, which take a state and return the next one, through the bind cache."""

from typing import Any

from heedful._core.arrays import Array
from heedful._frameworks import Framework
from heedful._frameworks.entry import bound
from heedful._ops.delta.api import decays_are_checked
from heedful._ops.dispatch import always_runs_on_cpu
from heedful._ops.linear.fingerprints import certainly_fits, fingerprint_key
from heedful._ops.linear.operation import LINEAR
from heedful._ops.linear.options import check_lse, linear_call, state_keys
from heedful._ops.linear.spec import FEATURE_MAPS, STATE, LinearCall


def _call_to_bind(
    framework: Framework, *arrays: Array, return_lse: Any, backend: Any, **options: Any
) -> LinearCall | None:
    keys = state_keys(options["feature_map"], options["projection"])
    state = {key: options.pop(part) for key, part in zip(keys, STATE, strict=False)}
    call = linear_call(framework, *arrays, **options | {"state": state, "return_state": True})
    check_lse(return_lse, options["feature_map"])
    return call if always_runs_on_cpu(framework, LINEAR, call, backend) else None


_KEYWORDS = f"feature_map projection causal key_mask log_decay normalize layout return_lse backend {' '.join(STATE)}"


@bound(LINEAR, _call_to_bind, _KEYWORDS, decays_are_checked)
def _bound_outputs(q: Array, k: Array, v: Array, **options: Any) -> Any:
    """None, unless the cache serves the call. It takes the parts of the state by their names in a LinearCall."""


def bound_step(framework: Framework, q: Array, k: Array, v: Array, state: Any, **options: Any) -> Any:
    """What `linear_attention` returns with `return_state`, or None if the call must take the ordinary way."""
    feature_map, projection = options["feature_map"], options["projection"]
    if framework.is_compiling() or type(state) is not dict or feature_map not in FEATURE_MAPS:
        return None
    keys, recorded = state_keys(feature_map, projection), fingerprint_key(feature_map, projection)
    if state.keys() != ({*keys, recorded} if recorded else {*keys}):
        return None
    found = _bound_outputs(q, k, v, **options, **{part: state[key] for key, part in zip(keys, STATE, strict=False)})
    if found is None:
        return None
    out, *lse = found[: -len(keys)]
    values, *rows = found[-len(keys) :]
    new_state = dict(zip(keys, (values, *[row.squeeze(-2) for row in rows]), strict=True))
    if recorded:
        given = state[recorded]
        is_plain = type(given) is type(values) and given.dtype == values.dtype and framework.has_values(given)
        if not (is_plain and certainly_fits(framework.to_numpy(projection), framework.to_numpy(given))):
            return None
        new_state[recorded] = framework.stop_gradient(given).clone()
    return out, *lse, new_state

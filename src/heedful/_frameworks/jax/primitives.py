"""JAX primitives over trees of arrays that all have their batch axes first, so that `vmap` only adds one."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from heedful._core.arrays import Array
from heedful._frameworks.jax.arrays import usual_promotion
from heedful._frameworks.jax.ffi import HandshakeRefused
from heedful._frameworks.jax.lowering import Setup


class TreePrimitive:
    """`types(setup, *trees)` describes the results, and `compute(setup, on_cpu, *trees)` computes them."""

    def __init__(self, name: str, types: Callable[..., Any], compute: Callable[..., Any]) -> None:
        self.types, self._compute = types, compute
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_results)
        batching.primitive_batchers[primitive] = self._batched
        self._jitted = jax.jit(primitive.bind, static_argnames=("setup", "tree"))
        # Only now is the device known: wherever it is not the CPU, the blockwise implementation takes over.
        mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(self._lowered, False)))
        mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(self._lowered, True)), platform="cpu")

    def __call__(self, setup: Setup, *trees: Any) -> Any:
        leaves, tree = jax.tree.flatten(trees)
        results = self.primitive.bind(*leaves, setup=setup, tree=tree)
        return jax.tree.unflatten(jax.tree.structure(self.types(setup, *trees)), results)

    def _run_eagerly(self, *leaves: Array, setup: Setup, tree: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(*leaves, setup=setup, tree=tree)

    def _abstract_results(self, *leaves: Any, setup: Setup, tree: Any) -> list[Any]:
        trees = tree.unflatten(leaves)
        kinds, first = jax.tree.leaves(self.types(setup, *trees)), trees[0][setup.signature.main[0]]
        return [first.update(shape=kind.shape, dtype=kind.dtype, weak_type=False) for kind in kinds]

    def _lowered(self, is_cpu: bool, *leaves: Array, setup: Setup, tree: Any) -> list[Array]:
        trees, setup = tree.unflatten(leaves), setup._replace(may_be_on_cpu=is_cpu)
        with jax.default_matmul_precision(setup.precision), usual_promotion():
            if is_cpu and setup.backend == "cpu":
                with contextlib.suppress(HandshakeRefused):
                    return jax.tree.leaves(self._compute(setup, True, *trees))
            return jax.tree.leaves(self._compute(setup, False, *trees))

    def _batched(self, leaves: Sequence[Array], axes: Sequence[Any], *, setup: Setup, tree: Any) -> Any:
        pairs = list(zip(leaves, axes, strict=True))
        size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
        leaves = [leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
        setup = setup._replace(gradient_shapes=tuple([(name, (size, *shape)) for name, shape in setup.gradient_shapes]))
        results = self.primitive.bind(*leaves, setup=setup, tree=tree)
        return results, [0] * len(results)

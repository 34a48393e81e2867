"""Cutting a call into tiles of queries and keys, and walking those that hold a visible pair."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from heedful._core.arrays import Array
from heedful._frameworks.jax import arrays
from heedful._ops.attention.reference import visible_pairs
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.attention.visibility import Places, in_reach, intersect

BLOCK = 256


class Block(NamedTuple):
    """A run of queries or keys. The last one of an array moves back to stay inside, so that nothing is padded."""

    start: Array
    size: int
    fresh: Array  # for each of them, whether no earlier block has had it

    @property
    def indices(self) -> Array:
        return self.start + jnp.arange(self.size)


def block_at(wanted: Array, length: int) -> Block:
    size = min(BLOCK, length)
    start = jnp.minimum(wanted, length - size)
    return Block(start, size, start + jnp.arange(size) >= wanted)


def block_count(length: Any) -> Any:
    return (length + BLOCK - 1) // BLOCK


def _corner(array: Array, rows: Block | None, columns: Block | None) -> list[Any]:
    # XLA clamps a start so that the slice fits. An axis that is taken whole therefore starts at 0.
    starts = [*[0] * (array.ndim - 2), *(0 if block is None else block.start for block in (rows, columns))]
    return [jnp.asarray(start, jnp.int32) for start in starts]


def cut(array: Any, rows: Block | None, columns: Block | None = None) -> Any:
    """These rows and columns, along whichever of the two axes the array does not broadcast."""
    if array is None or isinstance(array, int):
        return array
    pairs = zip(array.shape[-2:], (rows, columns), strict=True)
    sizes = [size if block is None else min(size, block.size) for size, block in pairs]
    return lax.dynamic_slice(array, _corner(array, rows, columns), (*array.shape[:-2], *sizes))


def put(array: Array, piece: Array, rows: Block | None, columns: Block | None = None) -> Array:
    return lax.dynamic_update_slice(array, piece.astype(array.dtype), _corner(array, rows, columns))


def add(array: Array, piece: Array, rows: Block | None, columns: Block | None = None) -> Array:
    return put(array, lax.dynamic_slice(array, _corner(array, rows, columns), piece.shape) + piece, rows, columns)


class KeySet(NamedTuple):
    """Some or all of the keys that the queries attend to."""

    call: AttentionCall
    at: Places
    first: Array  # for each query, the range of keys beyond which it sees none; both broadcast to (..., Lq, 1)
    end: Array
    # From the call's bias, a column of queries and a row of keys to their mask and bias; without it, both are dense.
    pairs: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None


class Tile(NamedTuple):
    call: AttentionCall  # for these queries and keys alone, but for a bias that `pairs` reads
    at: Places
    reach: Array
    rows: Block
    columns: Block
    pairs: Any

    def with_pairs(self, call: AttentionCall) -> AttentionCall:
        if self.pairs is None:
            return call
        mask, bias = self.pairs(call.bias, self.rows.indices[:, None], self.columns.indices)
        return call._replace(mask=mask, bias=bias)

    @property
    def visible(self) -> Array:
        return visible_pairs(arrays, self.with_pairs(self.call), self.at, self.reach)


def _tile(keys: KeySet, rows: Block, columns: Block) -> Tile:
    whole, at = keys.call, Places(*(cut(part, rows, columns) for part in keys.at))
    call = whole._replace(
        q=cut(whole.q, rows),
        k=cut(whole.k, columns),
        v=cut(whole.v, columns),
        bias=whole.bias if keys.pairs else cut(whole.bias, rows, columns),
        mask=cut(whole.mask, rows, columns),
        key_mask=cut(whole.key_mask, rows, columns),
    )
    return Tile(call, at, intersect(rows.fresh[:, None] & columns.fresh, in_reach(call, at)), rows, columns, keys.pairs)


def for_each_tile(keys: KeySet, rows: Block, step: Callable[[Tile, Any], Any], carry: Any) -> Any:
    """Fold `step` over the tiles within these queries' range."""
    length = keys.call.k.shape[-2]
    if keys.call.k.size == 0:
        return carry
    first, end = jnp.clip(cut(keys.first, rows).min(), 0, length), jnp.clip(cut(keys.end, rows).max(), 0, length)

    def body(index: Array, carry: Any) -> Any:
        return step(_tile(keys, rows, block_at(first + index * BLOCK, length)), carry)

    return lax.fori_loop(0, block_count(jnp.maximum(end - first, 0)), body, carry)


def for_each_block(q: Array, step: Callable[[Block, Any], Any], carry: Any) -> Any:
    if q.size == 0:
        return carry
    length = q.shape[-2]
    return lax.fori_loop(0, block_count(length), lambda i, carry: step(block_at(i * BLOCK, length), carry), carry)

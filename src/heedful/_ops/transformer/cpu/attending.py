"""The stages of a layer's attention: to its tokens' own keys, or to a cache that is contiguous or in pages."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from heedful._core.operands import ArrayType
from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.jobs import Numbers
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Source, Stage
from heedful._cpu.target import PANEL, padded
from heedful._ops.attention.cpu import plan as exact
from heedful._ops.attention.cpu.int8 import plan as int8
from heedful._ops.attention.cpu.int8.layout import SEGMENT_KEYS
from heedful._ops.attention.cpu.job import DECODE_ROWS, ForwardJob
from heedful._ops.attention.spec import FARTHEST, AttentionCall
from heedful._ops.paged.cpu.sharing import with_shared_pages
from heedful._ops.transformer.cpu.plan import any_strides
from heedful._ops.transformer.cpu.scratch import Rows, Scratch
from heedful._ops.transformer.spec import OWN_KEYS, Attention

CODED = "uint8"  # the dtype of a cache in int8
PIECE_ROWS = 8 * PANEL  # of a prompt over pages
_LEAST_SPLIT_KEYS = 64
_SEQUENCE_FIELDS = "q_bounds", "key_starts", "key_lengths", "page_table"


class Paged(NamedTuple):
    """A cache in pages, and about how many *sequences* of each kind attend to it. Each is some rows of the tokens.

    A table has a row for each sequence: its first token and the end of them, among all the samples'; the first key that
    it sees, and its length, with those tokens as the last keys; and then its pages.
    """

    page_size: int
    steps: int  # those with few rows
    pieces: int  # of prompts, each with up to PIECE_ROWS
    writes: int  # whole sequences, if the cache is in int8
    shares: bool  # some neighbouring steps begin with the same pages
    are_heads_adjacent: bool


class Attending(NamedTuple):
    """What a call tells one attention."""

    window: tuple[int | None, int | None] = (None, None)
    has_key_mask: bool = False
    has_mask: bool = False
    bias: str | None = None  # its dtype
    has_sinks: bool = False
    keys: int = 0  # roughly how many, unless they are the tokens' own
    keys_dtype: str = "float32"
    may_use_int8: bool = False
    paged: Paged | None = None

    def sources(self, spec: Attention) -> dict[str, Source]:
        """`new_rows` has each token's row in the cache, less its position. `rows` has the first and the end of those
        seen. Floats in pages come twice: as (1, heads, rows, size) to write, and as pages to read.
        """
        sources = {}
        if spec.keys != OWN_KEYS:
            stores = ("keys", "values", *("key_pages", "value_pages") * bool(self.paged))
            sources = dict.fromkeys(stores, any_strides(self.keys_dtype, 4)) | {"new_rows": any_strides("int64", 3)}
        if self.paged:
            tables = [f"{kind} {field}" for kind in ("steps", "pieces", "writes") for field in _SEQUENCE_FIELDS]
            sources |= dict.fromkeys(tables, Source("int64", 4, (0, 3), 8))
        elif spec.keys != OWN_KEYS:
            sources["rows"] = Source("int64", 4, (3,), 8)
        dtypes = {"key_mask": self.has_key_mask and "bool", "mask": self.has_mask and "bool", "bias": self.bias}
        dtypes["sinks"] = self.has_sinks and "float32"
        sources |= {name: any_strides(dtype, 4) for name, dtype in dtypes.items() if dtype}
        return {f"{spec.name}.{name}": source for name, source in sources.items()}


class AttentionStages:
    """`given` are the scratch arrays of q, and of any keys and values that do not go straight into a cache."""

    def __init__(
        self,
        scratch: Scratch,
        spec: Attention,
        told: Attending,
        given: list[Any],
        out: Rows,
        name: Callable[[str], Any],
    ) -> None:
        self._scratch, self._told, self._is_own, self._threads = scratch, told, spec.keys == OWN_KEYS, scratch.threads
        self._is_coded, self._named = told.keys_dtype == CODED, lambda field: name(f"{spec.name}.{field}")
        q, is_packed, (left, right) = scratch.type_of(given[0]), bool(told.paged), told.window
        shapes = ((scratch.samples, spec.kv_heads, told.keys or scratch.length, x) for x in (spec.dim, spec.value_dim))
        k, v = (ArrayType(q.dtype, shape) for shape in shapes)
        self._call = AttentionCall(q, k, v, left=left, right=right, scale=spec.scale, softcap=spec.softcap)
        self._group = spec.heads // spec.kv_heads
        fields: dict[str, Any] = {field: self._named(field) for field in ("key_mask", "mask", "bias", "sinks")}
        fields |= {"q": scratch.by_heads(given[0], is_packed), "out": scratch.by_heads(out, is_packed)}
        stores = [self._named(x) for x in (("key_pages", "value_pages") if is_packed else ("keys", "values"))]
        if self._is_coded:
            segment_keys = told.paged.page_size if told.paged else SEGMENT_KEYS
            fields |= {
                "coded_keys": stores[0],
                "coded_values": stores[1],
                "segment_keys": segment_keys,
                "is_cache": True,
            }
        is_in_scratch = self._is_coded or self._is_own
        fields["k"], fields["v"] = (
            [scratch.by_heads(rows, is_packed) for rows in given[1:]] if is_in_scratch else stores
        )
        if self._is_own:
            fields |= {"q_bounds": "bounds", "k_bounds": "bounds"}
        else:  # the caller has checked every row and page
            fields |= {"q_bounds": "bounds", "k_bounds": self._named("rows"), "k_length": FARTHEST}
        self._fields = fields

    def _step(self, samples: int, rows: int, heads: int = 1, **fields: Any) -> Stage:
        """With the heads that an item takes."""
        (_, kv_heads, keys, value_dim), threads = self._call.v.shape, self._threads
        problems = samples * kv_heads
        items = problems // heads
        splits = threads // math.gcd(items, threads) if items < exact.ITEMS_PER_THREAD * threads else 1
        splits = max(min(splits, keys // _LEAST_SPLIT_KEYS), 1)
        if splits > 1:
            fields["partials"] = self._scratch.named(
                "partials", result((problems * splits, rows, padded(value_dim) + 2))
            )
            fields["arrivals"] = self._scratch.named("arrivals", result((problems,), "int64", zeroed=True))
        job = exact.job_for(ForwardJob, self._call, chunk_tiles=heads, splits=splits).replace(**self._fields | fields)
        flops = 4 * heads * padded(rows) * value_dim * keys / splits
        return Stage(int8.DECODE if self._is_coded else exact.DECODE, job, items * splits, flops)

    def _contiguous(self) -> list[Stage]:
        told, call, length = self._told, self._call, self._scratch.length
        is_step = not self._is_own and length * self._group <= DECODE_ROWS
        if is_step and not (self._is_coded and (told.has_mask or told.bias)):
            stage = self._step(self._scratch.samples, length * self._group)
        else:
            stage = exact.tiled_stage(call, self._threads)
            stage = stage._replace(job=stage.job.replace(**self._fields))
            stage = int8.in_int8(stage) if self._is_coded else stage
        if self._is_coded:
            return [int8.coding_stage(stage.job, length, self._threads), stage]
        if not told.may_use_int8 or int8.why_no_gain(call, call.q.dtype):
            return [stage]
        stage = int8.in_int8(
            stage, **{field: self._scratch.named(field, x) for field, x in int8.segments_for(call).items()}
        )
        return [int8.coding_stage(stage.job, call.k.shape[2], self._threads), stage]

    def _sequences(self, kind: str, paged: Paged) -> dict[str, Any]:
        """The job's fields for those of one kind. They take the place of the samples."""
        fields = {field: self._named(f"{kind} {field}") for field in _SEQUENCE_FIELDS}
        sizes = {
            "batch_shape": Numbers([getattr(paged, kind)]),
            "q_length": self._scratch.samples * self._scratch.length,
        }
        return fields | sizes | {"page_size": paged.page_size, "page_count": FARTHEST}

    def _paged(self, paged: Paged) -> list[Stage]:
        (_, kv_heads, keys, dim), stages = self._call.k.shape, []
        tiled = int8.FORWARD if self._is_coded else exact.FORWARD[product_for(self._call.q.dtype)]
        job = exact.job_for(ForwardJob, self._call, chunk_tiles=PIECE_ROWS // PANEL).replace(**self._fields)
        if paged.writes:
            writing = job.replace(**self._sequences("writes", paged))
            stages.append(int8.coding_stage(writing, self._scratch.length if paged.pieces else 1, self._threads))
        if paged.pieces:
            pieces = job.replace(**self._sequences("pieces", paged))
            stages.append(Stage(tiled, pieces, paged.pieces * kv_heads, 2 * PIECE_ROWS * keys * dim))
        if not paged.steps:
            return stages
        are_together = paged.are_heads_adjacent and not self._is_coded and paged.steps >= 2 * self._threads
        heads = exact.most_heads(self._call, self._group) if are_together else 1
        step = self._step(paged.steps, DECODE_ROWS, heads, **self._sequences("steps", paged))
        if not paged.shares or self._told.window[0] is not None:
            return [*stages, step]
        sharing, scratch = with_shared_pages(step, tiled, self._threads)
        self._scratch.results |= scratch
        return stages + sharing

    def stages(self) -> list[Stage]:
        return self._paged(self._told.paged) if self._told.paged else self._contiguous()

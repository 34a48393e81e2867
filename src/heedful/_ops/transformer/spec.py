"""A layer as a graph of what it computes for one token.

Each node is a vector of floats. Only a *block*, such as attention, brings tokens together. Arrays appear by name.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

Cells: TypeAlias = Any  # an int64 array. Each entry names one element of one node, as `node << 32 | index`
Operand: TypeAlias = Any  # an int, for a whole node; a float, for a number; or Cells

ROWS, ENTRIES = "rows", "entries"  # inputs: an array with a row for each token, and a vector that all tokens share
PRODUCT = "product"
REDUCTIONS = "sum", "largest"  # of runs of equal length, one for each element of the result
BLOCKS = "attention", "convolution", "delta rule", "experts", "pause"
ATTENTION, CONVOLUTION, DELTA_RULE, EXPERTS, PAUSE = BLOCKS
OWN_KEYS, CACHED_KEYS, GIVEN_KEYS = "own", "cached", "given"
FIRST_KEYS = 4  # of a linearized decoder, which stay exact
QUERY_BOUND, GATE_BOUND, FASTEST_DECAY = 25.0, 10.0, 0.5  # they keep its sums within float32's range
_KINDS_KEPT = 256
T = TypeVar("T")


class Weights(NamedTuple):
    """A product's: some rows of a matrix. In an expert, each array has one more axis in front, for the experts."""

    rows: int
    depth: int
    weight: str
    scales: str | None = None  # of each row, if the weights are packed
    bias: str | None = None
    first_row: int = 0
    is_transposed: bool = False  # the array is (inputs, outputs)
    is_dense: bool = True  # along its last axis
    dtype: str = "float32"
    run_bytes: int = 0  # of its format, if it is packed
    columns: str | None = None  # each one's factor, if that format has them


class FeatureMaps(NamedTuple, Generic[T]):
    """A linearized attention's. `_models/linearizing/fitted.py` has the formula."""

    query_centre: T
    query_weight: T
    query_bias: T
    key_centre: T
    key_weight: T
    key_bias: T
    key_gate: T
    log_rate: T  # the decay is exp(-exp(log_rate))

    @staticmethod
    def shapes(heads: int, kv_heads: int, dim: int, features: int) -> "FeatureMaps[tuple[int, int, int]]":
        of_queries = (heads, 1, dim + 1), (heads, dim + 1, features), (heads, 1, features)
        of_keys = (kv_heads, 1, dim), (kv_heads, dim, features), (kv_heads, 1, features)
        return FeatureMaps(*of_queries, *of_keys, (kv_heads, dim, 1), (kv_heads, 1, 1))


class Far(NamedTuple):
    """What a linearized attention does with the keys beyond its window. Its cache is a `Past`."""

    maps: FeatureMaps[str]
    features: int
    window: int
    is_unturned: bool  # the maps get two more operands: q and k without their rotary positions


class Attention(NamedTuple):
    """Its operands are q, and unless the keys are given whole, the token's own k and v."""

    name: str  # the start of its arrays' names
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    scale: float
    softcap: float | None
    keys: str
    far: Far | None = None


class Convolution(NamedTuple):
    """Causal, and of each feature apart."""

    taps: str  # (features, width)
    width: int
    past: str | None  # (batch, features, width): the last inputs, which it brings up to date


class DeltaRule(NamedTuple):
    """Its operands are q, k, v, beta and the log decay."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    normalizes: bool
    state: str | None


class Experts(NamedTuple):
    """Its operands are x, the numbers of the experts that the token has chosen, and the weight of each."""

    experts: int
    slots: int  # so many are chosen
    layer: "Layer"  # what one expert computes


class Pause(NamedTuple):
    """The caller computes it from its operands, between two launches."""

    number: int
    sizes: tuple[int, ...]  # of its operands


class Node(NamedTuple):
    """Any other `op` than those above works element by element. `cpu/routines.py` lists them."""

    op: str
    size: int
    operands: tuple[Operand, ...] = ()
    detail: Any = None  # an input's name, or one of the records above

    def sources(self) -> list[int]:
        """The nodes that it reads."""
        return list(dict.fromkeys(node for operand in self.operands for node in nodes_in(operand)))


def cells_of(node: int, size: int) -> Cells:
    return np.arange(node << 32, (node << 32) + size, dtype=np.int64)


def indices_of(cells: Cells) -> Any:
    return cells & 0xFFFFFFFF


def nodes_in(operand: Operand) -> list[int]:
    if not isinstance(operand, np.ndarray):
        return [operand] if isinstance(operand, int) else []
    first, last = int(operand.min()) >> 32, int(operand.max()) >> 32
    return [first] if first == last else np.unique(operand >> 32).tolist()


class Graph:
    """A node comes after all that it reads."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def operand(self, given: "float | Cells") -> Operand:
        if not isinstance(given, np.ndarray):
            return float(given)
        cells = given.reshape(-1)
        node = int(cells[0]) >> 32
        is_whole = len(cells) == self.nodes[node].size and np.array_equal(cells, cells_of(node, len(cells)))
        return node if is_whole else cells

    def whole(self, cells: Cells) -> int:
        """The node that consists of just these."""
        found = self.operand(cells)
        return found if isinstance(found, int) else int(self.add("copy", cells.size, [cells])[0]) >> 32

    def add(self, op: str, size: int, operands: Sequence["float | Cells"] = (), detail: Any = None) -> Cells:
        takes_whole_nodes = op in (PRODUCT, *BLOCKS, *REDUCTIONS)
        node = Node(op, size, tuple(map(self.whole if takes_whole_nodes else self.operand, operands)), detail)
        self.nodes.append(node)
        return cells_of(len(self.nodes) - 1, size)


class Layer:
    """A finished graph. Equal ones are one object, so layers of one kind share their plans."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self.nodes, self.outputs = tuple(nodes), tuple(outputs)  # output i goes to the array f"out{i}"
        digest = hashlib.sha256(repr(self.outputs).encode())
        for op, size, operands, detail in self.nodes:
            digest.update(repr((op, size, detail)).encode())
            for operand in operands:
                digest.update(operand.tobytes() if isinstance(operand, np.ndarray) else f"{operand!r},".encode())
        self._digest = digest.digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and other._digest == self._digest

    def __repr__(self) -> str:
        return f"Layer({self._digest.hex()})"

    def details(self, op: str) -> list[Any]:
        return [node.detail for node in self.nodes if node.op == op]


_shared = functools.lru_cache(_KINDS_KEPT)(lambda layer: layer)


def _needed(nodes: Sequence[Node], results: Sequence[Cells]) -> set[int]:
    """A block other than a pause may write to a cache, so it is needed even if its result is not."""
    needed = {node for cells in results for node in nodes_in(cells)}
    for index in reversed(range(len(nodes))):
        if index in needed or (nodes[index].op in BLOCKS and nodes[index].op != PAUSE):
            needed.update(nodes[index].sources(), [index])
    return needed


def _separate_ranges(index: int, size: int, uses: Sequence[Operand]) -> Iterator[tuple[int, int]]:
    """Of a node's elements. Each of the uses lies within one."""
    spans = []
    for use in uses:
        own = (0, size - 1) if isinstance(use, int) else indices_of(use[use >> 32 == index])
        spans.append((int(np.min(own)), int(np.max(own)) + 1))
    (first, end), *rest = sorted(spans)
    for start, stop in rest:
        if start >= end:
            yield first, end
            first = start
        end = max(end, stop)
    yield first, end


def finished(graph: Graph, results: Sequence[Cells]) -> Layer:
    """Without what no result needs. A product whose parts go separate ways, as q, k and v do, becomes several."""
    needed, new = sorted(_needed(graph.nodes, results)), Graph()
    results = [cells.reshape(-1) for cells in results]
    uses: dict[int, list[Operand]] = {index: [] for index in needed}
    for operand in (*results, *(operand for index in needed for operand in graph.nodes[index].operands)):
        for node in nodes_in(operand):
            uses[node].append(operand)
    moved: dict[int, Cells] = {}  # each old node's elements, in the new graph

    def translated(operand: Operand) -> "float | Cells":
        if not isinstance(operand, np.ndarray):
            return moved[operand] if isinstance(operand, int) else operand
        cells = np.empty_like(operand)
        for node in nodes_in(operand):
            is_its = operand >> 32 == node
            cells[is_its] = moved[node][indices_of(operand[is_its])]
        return cells

    def computed(cells: Cells, among: Sequence[str]) -> Cells:
        """What already lies in one array gets into another only by being copied."""
        node = new.operand(cells)
        return new.add("copy", cells.size, [cells]) if isinstance(node, int) and new.nodes[node].op in among else cells

    for index in needed:
        op, size, operands, detail = graph.nodes[index]
        given: list[Any] = list(map(translated, operands))
        if op in BLOCKS:
            given = [computed(cells, (ROWS, ENTRIES, *BLOCKS)) for cells in given]
        if op == PRODUCT:
            moved[index] = np.zeros(size, np.int64)
            for first, end in _separate_ranges(index, size, uses[index]):
                part = detail._replace(rows=end - first, first_row=detail.first_row + first)
                moved[index][first:end] = new.add(PRODUCT, end - first, given, part)
        elif op == "copy" and isinstance(given[0], np.ndarray) and isinstance(new.operand(given[0]), int):
            moved[index] = given[0]
        else:
            moved[index] = new.add(op, size, given, detail)
    outputs = [new.whole(computed(translated(cells), BLOCKS)) for cells in results]
    return _shared(Layer(new.nodes, outputs))

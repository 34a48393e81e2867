"""All that a profile has measured. The findings and every form of the report are computed from this alone."""

from dataclasses import dataclass, field
from statistics import median

FUSED, LINEAR, FALLBACK, WRITTEN_OUT = "fused", "linear", "fallback", "written out"  # how a call computes attention
AS_IT_IS = "model  # as it is"
TIME_PARTS = "attention", "matrix_products", "copies", "rest"
MEMORY_PARTS = "weights", "inputs", "attention", "activations", "gradients"


@dataclass(frozen=True)
class Calls:
    """The attention calls of one run that have one shape and one kernel."""

    kernel: str
    path: str
    q_shape: tuple[int, ...]  # (*batch, heads, queries, dim)
    keys: int  # for single queries, the most
    dtype: str
    count: int
    seconds: float  # of them all, with their backward passes
    score_bytes: int  # of one Lq x Lk array, if the path stores it
    cause: str | None  # of a fallback

    @property
    def shape(self) -> str:
        return f"({', '.join(map(str, self.q_shape))}) on {self.keys:,} keys"


@dataclass(frozen=True)
class Phases:
    prefill_seconds: float  # up to the first new token
    token_seconds: float  # of each later one
    weight_bytes: int  # that it reads
    bandwidth_share: float  # the time that reading so many bytes takes, over the token's


@dataclass(frozen=True)
class Option:
    code: str
    speedup: float
    difference: float | None  # a Difference's `relative`
    seconds: float


@dataclass(frozen=True)
class Side:
    """The baseline or the candidate."""

    name: str
    samples: tuple[float, ...]  # the seconds of a run in each round, unprofiled
    traced_seconds: float  # of the run that the shares below come from
    time: dict[str, float]  # adds up to `seconds`
    overhead_seconds: float  # in Python and in starting operators; part of the above
    operators: int
    kernels: tuple[str, ...]  # the names of those that are attention or products
    memory: dict[str, int]  # what holds the peak
    layout_copy_seconds: float
    layout_copy_bytes: int  # around one attention call, at most
    layout_copy_names: tuple[str, ...]
    calls: tuple[Calls, ...]
    skips_padding: bool
    dtype: str = "float32"  # of most of its weights
    is_int8: bool = False  # its products are
    packed_in: str | None = None  # the narrowest format of its weights
    phases: Phases | None = None

    @property
    def seconds(self) -> float:
        return median(self.samples)

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def working_bytes(self) -> int:
        return self.memory["attention"] + self.memory["activations"]

    @property
    def attention_share(self) -> float:
        return self.time["attention"] / self.seconds


@dataclass(frozen=True)
class Difference:
    relative: float | None  # the largest, as a share of an output's largest value; None if they cannot be compared
    tolerance: float
    detail: str
    is_only_at_padding: bool = False

    @property
    def is_significant(self) -> bool:
        return self.relative is None or self.relative > self.tolerance


@dataclass(frozen=True)
class BreakEven:
    """A linear attention call beside exact attention of the same shape."""

    length: int
    linear_seconds: float
    exact_seconds: float
    turning_length: int | None  # from which linear attention is faster; None if it still was not at `longest`
    longest: int


@dataclass(frozen=True)
class Linearization:
    """On samples that were held out of its fit."""

    losses: tuple[float, float] | None  # the model's, and the candidate's
    cosine: float  # between their outputs
    turning_length: int | None  # from which a prompt is faster than with `accelerate` alone
    longest: int  # that was tried


@dataclass(frozen=True)
class HalfPrecision:
    dtype: str
    slowdown: float  # of a matrix product against float32


@dataclass(frozen=True)
class Measurements:
    baseline: Side
    candidate: Side
    task: str  # "inference", "training" or "generation"
    inputs: str
    device: str
    threads: int
    difference: Difference
    tokens: int  # in the padding mask; 0 without one
    padded_tokens: int
    break_even: BreakEven | None
    half_precision: HalfPrecision | None
    batch: int = 0  # if it is known
    sorted_batches: int = 0  # if a run is several
    has_fast_bfloat16: bool = False
    missed: dict[str, str] = field(default_factory=dict)  # the candidate's modules that heedful left, and why
    skipping_speedup: float | None = None  # with padding="skip", if the candidate computes padding that it could skip
    int8_attention: Option | None = None  # over the candidate, if its contexts are long
    linearization: Linearization | None = None
    options: tuple[Option, ...] = ()
    failed_options: dict[str, str] = field(default_factory=dict)

    @property
    def sides(self) -> dict[str, Side]:
        return {"baseline": self.baseline, "candidate": self.candidate}

    @property
    def _ratios(self) -> list[float]:
        return sorted(old / new for old, new in zip(self.baseline.samples, self.candidate.samples, strict=True))

    @property
    def speedup(self) -> float:
        return median(self._ratios)

    @property
    def spread(self) -> tuple[float, float]:
        """The range of the rounds' ratios, less the extremes of nine: it holds the true median 19 times in 20."""
        ratios = self._ratios
        return (ratios[1], ratios[-2]) if len(ratios) >= 9 else (ratios[0], ratios[-1])

    @property
    def attention_limit(self) -> float:
        """The speed-up if the baseline's attention took no time at all."""
        return 1 / max(1 - self.baseline.attention_share, 1e-3)

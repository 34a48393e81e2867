"""The dtypes that a user's function computes in. A narrow one is held in a wider kind, and rounded after each step."""

STORED_AS = {
    "bool": "bool",
    **dict.fromkeys(("uint8", "int8", "uint16", "int16", "int32"), "int32"),
    "int64": "int64",
    **dict.fromkeys(("float16", "bfloat16", "float32"), "float"),
    "float64": "double",
}
HALVES = "float16", "bfloat16"
FLOATING = *HALVES, "float32", "float64"
LIMITS = {
    "bool": (0, 1),
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16)},
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
OF_KINDS = {"bool": "bool", "int32": "int32", "int64": "int64", "float": "float32", "double": "float64"}
_ORDER = (*STORED_AS,)


def holds(wide: str, narrow: str) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide in LIMITS and narrow in LIMITS:
        return LIMITS[wide][0] <= LIMITS[narrow][0] and LIMITS[narrow][1] <= LIMITS[wide][1]
    return wide == narrow or (wide in ("float32", "float64") and narrow in FLOATING and narrow != "float64")


def promoted(first: str, second: str) -> str:
    """By PyTorch's rules: any float outranks any integer."""
    if first == second:
        return first
    if (first in FLOATING) != (second in FLOATING):
        return first if first in FLOATING else second
    return next(dtype for dtype in _ORDER if holds(dtype, first) and holds(dtype, second))

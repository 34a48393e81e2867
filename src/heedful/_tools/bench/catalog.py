"""Every named case."""

from heedful._tools.bench import (
    delta,
    embeddings,
    exact,
    forward_mode,
    functions,
    generation,
    in_jax,
    linear,
    long_contexts,
    models,
    neighborhood,
    other_models,
    paged,
    requests,
)
from heedful._tools.bench.case import Case

CASES: dict[str, Case] = {
    **exact.CASES,
    **functions.CASES,
    **forward_mode.CASES,
    **paged.CASES,
    **linear.CASES,
    **delta.CASES,
    **neighborhood.CASES,
    **in_jax.CASES,
    **models.CASES,
    **embeddings.CASES,
    **other_models.CASES,
    **generation.CASES,
    **long_contexts.CASES,
    **requests.CASES,
}
QUICK = "vision", "encoder", "vision-train", "padded", "bfloat16-train", "window", "decode", "linear-4k", "na2d"

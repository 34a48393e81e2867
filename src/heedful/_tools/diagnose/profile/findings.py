"""What the measurements mean. Each rule gives its message, with its figures and a next step, or None."""

from collections.abc import Callable
from dataclasses import dataclass

from heedful._models.report import AccelerationReport
from heedful._tools.diagnose.profile.measurements import AS_IT_IS, FALLBACK, WRITTEN_OUT, Measurements, Side
from heedful._tools.diagnose.units import duration, size

_MISSES_SHOWN = 5
Rule = Callable[[Measurements], str | None]


@dataclass(frozen=True)
class Finding:
    code: str  # stable, for programs
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def _on_either_side(rule: Callable[[Side], str | None]) -> Rule:
    """For a rule about one model, whose message follows "the baseline" or "the candidate"."""

    def either(found: Measurements) -> str | None:
        old, new = rule(found.baseline), rule(found.candidate)
        if new:
            return f"{'Like the baseline, the' if old else 'The'} candidate {new}"
        return old and f"The baseline {old} The candidate is free of this."

    return either


def _outputs_differ(found: Measurements) -> str | None:
    if not found.difference.is_significant:
        return None
    if found.linearization:
        return f"The candidate changes the results, as its attention is approximate: {found.difference.detail}."
    if found.difference.is_only_at_padding:
        return (
            f"The candidate changes the results: {found.difference.detail}. That is harmless if your code masks those "
            'positions; otherwise do not pass padding="skip".'
        )
    return (
        f"The candidate changes the results: {found.difference.detail}, where rounding explains "
        f"{found.difference.tolerance:.0e}. Check its masks and weights; if it approximates attention, fine-tune it "
        "and compare its quality before its speed."
    )


def _linearized(found: Measurements) -> str | None:
    if (fit := found.linearization) is None:
        return None
    cost = f"its outputs have a mean cosine of {fit.cosine:.4f} to the model's"
    if fit.losses:
        cost = f"its loss goes from {fit.losses[0]:.3f} to {fit.losses[1]:.3f}"
    turn = f" It is no faster than accelerate alone at up to {fit.longest:,} tokens." if fit.longest else ""
    if fit.turning_length:
        turn = f" From about {fit.turning_length:,} tokens it is faster than accelerate alone."
    return f"Linearized and accelerated, it is {found.speedup:.2f}x as fast, and on samples not fitted {cost}.{turn}"


def _no_change(found: Measurements) -> str | None:
    old, new = ({(c.kernel, c.q_shape, c.keys, c.dtype, c.count) for c in side.calls} for side in found.sides.values())
    if old != new or found.baseline.kernels != found.candidate.kernels:
        return None
    kernels = ", ".join(sorted({kernel for kernel, *_ in old})) or "no attention that could be recognised"
    return (
        f"Both run the same kernels on the same shapes ({kernels}), so the swap changed nothing. Transformers and "
        "PyTorch use SDPA by default; heedful.acceleration_report(candidate) lists what heedful could not reach."
    )


def _within_noise(found: Measurements) -> str | None:
    low, high = found.spread
    if (low > 1 or high < 1) and abs(found.speedup - 1) > 0.03:
        return None
    return (
        f"The speed-up of {found.speedup:.2f}x cannot be told from none: the rounds range from {low:.2f}x to "
        f"{high:.2f}x. Treat the two as equally fast, or measure again on an idle machine with a larger batch."
    )


def _no_cache(side: Side) -> str | None:
    lengths = [calls.keys for calls in side.calls if 1 < calls.keys == calls.q_shape[-2]]
    growing = sorted(length for length in set(lengths) if length - 1 in lengths)
    if len(growing) < 2:
        return None
    return (
        f"recomputes its prefix for every new token: attention runs on {growing[0] - 1:,}, then {growing[0]:,}, up to "
        f"{growing[-1]:,} queries, {sum(growing):,} token passes where a cache needs {len(growing):,}. Pass "
        "use_cache=True, or carry linear attention's state."
    )


def _below_break_even(found: Measurements) -> str | None:
    probe = found.break_even
    if probe is None or probe.linear_seconds <= probe.exact_seconds:
        return None
    turn = f"had not turned by {probe.longest:,} tokens"
    if probe.turning_length:
        turn = f"turns at about {probe.turning_length:,} tokens"
    return (
        f"At {probe.length:,} tokens a linear attention call takes {duration(probe.linear_seconds)}, and heedful's "
        f"exact attention {duration(probe.exact_seconds)}; that {turn}. "
        "Use exact attention at this length, or fewer features."
    )


def _slow_dtype(found: Measurements) -> str | None:
    probe = found.half_precision
    if probe is None or probe.slowdown < 1.3:
        return None
    return (
        f"A matrix product takes {probe.slowdown:.1f} times as long in {probe.dtype} as in float32 on this "
        f"{found.device}, which has no fast path for it. Use float32 here, unless memory is what you lack."
    )


def _cheaper_products(found: Measurements) -> str:
    """Only the remedies that apply here, and that the candidate has not taken."""
    new = found.candidate
    remedies = {
        "skip padding": _has_padding(found) and not new.skips_padding,
        "cast the model to bfloat16": new.dtype == "float32" and not new.packed_in and found.has_fast_bfloat16,
        'pass quantize="int8" to accelerate': found.device == "cpu" and found.task != "training" and not new.packed_in,
        "generate for several prompts at once": found.task == "generation" and found.batch == 1,
    }
    if not any(remedies.values()):
        return "it takes a smaller model."
    measured = "" if found.options else " explore=True (--explore) times the other precisions."
    return f"make those cheaper: {', or '.join(name for name, applies in remedies.items() if applies)}.{measured}"


def _faster_option(found: Measurements) -> str | None:
    best = next((option for option in found.options if option.difference is not None), None)
    if best is None or best.code == AS_IT_IS or best.speedup < 1.1 * max(found.speedup, 1):
        return None
    if found.task == "generation":
        change = f"{best.difference:.0%} of the tokens, the prompt's among them, differ"
    else:
        change = f"an output moves by up to {best.difference:.1e} of its largest value"
    return f"The fastest is {best.code.partition('  #')[0]}, at {best.speedup:.2f}x the baseline's speed; {change}."


def _missed_fast_path(found: Measurements) -> str | None:
    if not found.missed:
        return None
    lines = str(AccelerationReport({}, found.missed)).splitlines()
    more = f"; and {len(lines) - _MISSES_SHOWN} more" * (len(lines) > _MISSES_SHOWN)
    return f"In the candidate, heedful {'; '.join(lines[:_MISSES_SHOWN])}{more}."


def _overhead_bound(found: Measurements) -> str | None:
    side = found.baseline
    if side.overhead_seconds < 0.3 * side.seconds:
        return None
    is_cured = found.candidate.overhead_seconds < 0.5 * side.overhead_seconds
    step = (
        f"The candidate starts {found.candidate.operators:,}."
        if is_cured
        else "Batch more inputs together, or try torch.compile."
    )
    return (
        f"{side.overhead_seconds / side.seconds:.0%} of the baseline's {duration(side.seconds)} goes to Python and to "
        f"starting its {side.operators:,} operators, which no kernel shortens. {step}"
    )


def _attention_small_share(found: Measurements) -> str | None:
    side = found.baseline
    if not side.calls or side.attention_share >= 0.15:
        return None
    longest, gained = max(calls.keys for calls in side.calls), found.spread[0] > found.attention_limit
    return (
        f"Attention is {side.attention_share:.0%} of the baseline's time at up to {longest:,} keys, so no attention "
        f"kernel can give more than {found.attention_limit:.2f}x; matrix products are "
        f"{side.time['matrix_products'] / side.seconds:.0%}. "
        + ("The candidate gains more by speeding up the rest. For still more, " if gained else "For more, ")
        + _cheaper_products(found)
    )


def _no_attention(found: Measurements) -> str | None:
    if found.baseline.calls:
        return None
    return (
        f"None of the baseline's {found.baseline.operators:,} operators was recognised as attention, so its share is "
        "unknown. If the model is compiled or has a kernel of its own, profile it without that."
    )


def _quadratic_fallback(side: Side) -> str | None:
    stored = [
        calls
        for calls in side.calls
        if calls.path == FALLBACK
        or (calls.path == WRITTEN_OUT and calls.score_bytes > max(0.25 * side.working_bytes, 1e7))
    ]
    if not stored:
        return None
    worst = max(stored, key=lambda calls: calls.score_bytes)
    cure = (
        "Use float32 or narrower on the CPU" if worst.kernel.startswith("heedful") else "Call heedful.attention there"
    )
    return (
        f"stores every query's score for every key, {size(worst.score_bytes)} for each copy at {worst.shape}: it runs "
        f"{worst.kernel}, because {worst.cause or 'that is how its attention is written'}. {cure}, which stays fused."
    )


def _has_padding(found: Measurements) -> bool:
    return found.padded_tokens >= 0.1 * max(found.tokens, 1)


def _padding_waste(found: Measurements) -> str | None:
    if not (_has_padding(found) or (found.skipping_speedup or 0) > 1.03 * found.speedup):
        return None
    skipping = [name for name, side in found.sides.items() if side.skips_padding]
    step = {
        0: "Both compute it: sort the inputs by length, so that each batch has little.",
        1: f"Only the {''.join(skipping)} skips it; the other would gain from batches sorted by length.",
        2: "Both skip it in their matrix products; batches sorted by length would still save memory.",
    }[len(skipping)]
    if found.sorted_batches:
        step = "The batches are sorted already, so only smaller ones would have less."
    if found.skipping_speedup is not None:
        step += (
            f' If your code never reads the padded positions, accelerate(model, padding="skip") gives '
            f"{found.skipping_speedup:.2f}x in place of {found.speedup:.2f}x."
        )
    share = found.padded_tokens / found.tokens
    return f"{share:.0%} of the tokens are padding ({found.padded_tokens:,} of {found.tokens:,}). {step}"


def _int8_attention(found: Measurements) -> str | None:
    option = found.int8_attention
    if option is None or option.speedup < 1.1:
        return None
    change = f", and changes its outputs by {option.difference:.1%} of their largest" if option.difference else ""
    return (
        f"Attention is {found.candidate.attention_share:.0%} of the candidate's time. {option.code} makes it "
        f"{option.speedup:.2f}x as fast{change}."
    )


def _layout_copies(side: Side) -> str | None:
    share = side.layout_copy_seconds / side.seconds
    if share < 0.08 and side.layout_copy_bytes < max(0.5 * side.working_bytes, 5e7):
        return None
    return (
        f"spends {share:.0%} of its time on copies around attention ({', '.join(side.layout_copy_names)}), and up to "
        f"{size(side.layout_copy_bytes)} for one call. heedful reads any layout, grouped heads and neighborhoods "
        "in place: pass it views, with no contiguous, repeat or gather."
    )


def _memory_elsewhere(found: Measurements) -> str | None:
    side = found.baseline
    if not side.calls or side.memory["attention"] >= 0.15 * side.peak_bytes:
        return None
    holders = ", ".join(
        f"{part} {size(count)}" for part, count in side.memory.items() if count >= 0.01 * side.peak_bytes
    )
    why = "" if found.task == "training" else ", and without gradients no layer keeps anything"
    step = "use narrower weights" if side.dtype == "float32" else "use a smaller model"
    if found.task == "training":
        step = "checkpoint the layers"
    elif side.working_bytes > side.memory["weights"]:
        step = "use a shorter input" if found.batch == 1 else "use a smaller batch"
    return (
        f"Attention holds {side.memory['attention'] / side.peak_bytes:.0%} of the baseline's peak of "
        f"{size(side.peak_bytes)} ({holders}){why}, so another attention will not lower it. To save memory, {step}."
    )


# In the order in which they matter, each with the few words that a verdict may give as its reason.
RULES: dict[str, tuple[Rule, str | None]] = {
    "linearized": (_linearized, None),
    "outputs-differ": (_outputs_differ, None),
    "faster-option": (_faster_option, None),
    "missed-fast-path": (_missed_fast_path, None),
    "no-change": (_no_change, "both run the same kernels"),
    "no-cache": (_on_either_side(_no_cache), "generation recomputes its prefix"),
    "below-break-even": (_below_break_even, "linear attention does not pay at this length"),
    "slow-dtype": (_slow_dtype, "this device has no fast path for the dtype"),
    "overhead-bound": (_overhead_bound, "much of the time is in Python and launches"),
    "attention-small-share": (_attention_small_share, "attention is a small share of the time"),
    "no-attention": (_no_attention, None),
    "quadratic-fallback": (_on_either_side(_quadratic_fallback), None),
    "padding-waste": (_padding_waste, None),
    "int8-attention": (_int8_attention, None),
    "layout-copies": (_on_either_side(_layout_copies), None),
    "memory-elsewhere": (_memory_elsewhere, None),
    "within-noise": (_within_noise, None),
}


def findings_of(found: Measurements) -> list[Finding]:
    return [Finding(code, message) for code, (rule, _) in RULES.items() if (message := rule(found))]


def verdict_of(found: Measurements, findings: list[Finding]) -> str:
    codes, (low, high) = [finding.code for finding in findings], found.spread
    if "within-noise" in codes:
        verdict = f"The candidate is not measurably faster or slower ({found.speedup:.2f}x, {low:.2f} to {high:.2f})"
    elif found.speedup > 1:
        verdict = f"The candidate is {found.speedup:.2f}x as fast ({low:.2f} to {high:.2f})"
    else:
        verdict = f"The candidate is slower, at {found.speedup:.2f}x the speed ({low:.2f} to {high:.2f})"
    verdict += " on batches sorted by length" * bool(found.sorted_batches)
    verdict += ", and changes the outputs" if "outputs-differ" in codes else ", with the same outputs"
    verdict += " at the padding" * found.difference.is_only_at_padding
    reasons = [reason for code in codes if (reason := RULES[code][1])]
    gained = found.speedup > 1.1 and "within-noise" not in codes
    return f"{verdict}: {reasons[0]}." if reasons and not gained else f"{verdict}."

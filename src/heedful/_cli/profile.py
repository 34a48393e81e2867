"""`heedful profile`."""

import enum
import json
import re
import warnings
from pathlib import Path
from typing import Annotated

import charset_normalizer
import typer
from rich.console import Console

from heedful._cli.common import Dtype, check_writable, memory_limited, require
from heedful._cli.progress import stages


class Candidate(enum.StrEnum):
    accelerate = "accelerate"
    linearize = "linearize"


def read_texts(path: Path) -> list[str]:
    try:
        decoded = charset_normalizer.from_bytes(path.read_bytes()).best()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if decoded is None or "\0" in str(decoded):
        raise ValueError(f"{path} is not text in any known encoding; save it as UTF-8")
    texts = [text for line in re.split(r"[\r\n]", str(decoded)) if (text := line.replace("\ufeff", "").strip())]
    if not texts:
        raise ValueError(f"{path} is empty; write one sentence on each line")
    return texts


def profile(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, a folder, or package.module:function. Default: a built-in encoder.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Samples. Default: 8, or the first 32 texts.")] = None,
    length: Annotated[int | None, typer.Option(min=1, help="Tokens; texts are cut to it. Default: 128.")] = None,
    texts: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own sentences, one on each line.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: float32, or what a function returns.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cuda. Default: cpu, or what a function returns.")] = None,
    train: Annotated[bool, typer.Option("--train", help="Time the forward and backward pass.")] = False,
    generate: Annotated[bool, typer.Option("--generate", help="Time greedy generation.")] = False,
    new_tokens: Annotated[int | None, typer.Option(min=1, help="With --generate. Default: 16.")] = None,
    candidate: Annotated[Candidate | None, typer.Option(help="The swap to measure. Default: accelerate.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as a page.")] = None,
) -> None:
    """Time a model beside its accelerated copy, and say why that did or did not help."""
    if train and generate:
        raise typer.BadParameter("it excludes --train", param_hint="--generate")
    if new_tokens and not generate:
        raise typer.BadParameter("it needs --generate", param_hint="--new-tokens")
    check_writable(html, "--html")
    sentences = read_texts(texts) if texts else None
    require("torch", "the profiler", "torch")
    from heedful._diagnose.profile import loading, session
    from heedful._diagnose.profile.report import PLAIN_TEXT
    from heedful._diagnose.profile.subject import stand_in
    from heedful._models import linearize

    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    title, request = (
        model or "a built-in encoder",
        loading.Request(batch, length, sentences, generate, trust_remote_code),
    )
    with memory_limited(device in (None, "cpu")), stages(1 + len(session.STAGES), 9) as progress:
        progress.begin("loading")
        with session.fitting(f"{title}, with its inputs, does not fit in memory"):
            baseline, inputs, other = loading.load(model, request, dtype, device)
        if candidate and other is not None:
            raise ValueError(f"--candidate does not apply, because {model} returns its own")
        if candidate is Candidate.linearize:
            other = linearize(stand_in("model", baseline))
        count = (new_tokens or 16) if generate else None
        report = session.measure(baseline, inputs, other, train, count, progress.begin, progress.advance)
    report.title = title
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        report.print_to(Console(**PLAIN_TEXT))
    if html:
        html.write_text(report.to_html(), "utf-8")

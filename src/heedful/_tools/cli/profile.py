"""`heedful profile`."""

import codecs
import enum
import json
import re
import warnings
from pathlib import Path
from typing import Annotated

import typer
from bs4 import UnicodeDammit
from rich.console import Console

from heedful._cpu.runtime.notice import notify
from heedful._tools.cli.common import Dtype, check_writable, memory_limited, require
from heedful._tools.cli.progress import stages
from heedful._tools.diagnose.units import printable

_ENCODINGS = ["utf-8", "cp1252"]  # unless a byte-order mark names another


class Candidate(enum.StrEnum):
    accelerate = "accelerate"
    linearize = "linearize"


def _say(note: str) -> None:
    notify(printable(note))


def _decoded(path: Path, encoding: str | None) -> str:
    if encoding:
        return path.read_bytes().decode(encoding)
    found = UnicodeDammit(path.read_bytes(), user_encodings=_ENCODINGS)
    name = codecs.lookup(found.original_encoding or "utf-8").name
    if found.contains_replacement_characters or not name.startswith(("utf", *_ENCODINGS)):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; name its encoding with --encoding")
    if name != "utf-8":
        _say(f"{path} is not UTF-8, so {name} was assumed; if that is wrong, pass --encoding")
    return found.unicode_markup or ""


def read_texts(path: Path, encoding: str | None = None) -> list[str]:
    try:
        decoded = _decoded(path, encoding)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except LookupError as error:
        raise typer.BadParameter(
            f"{encoding!r} is no text encoding that Python knows", param_hint="--encoding"
        ) from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not in {encoding}: {error}; pass another --encoding") from error
    if "\0" in decoded:
        raise ValueError(
            f"{path} is not text, as it has zero bytes; for UTF-16 with no byte-order mark, pass --encoding utf-16-le"
        )
    texts = [text for line in re.split(r"[\r\n]", decoded) if (text := line.replace("\ufeff", "").strip())]
    if not texts:
        raise ValueError(f"{path} is empty; write one sentence on each line")
    return texts


def profile(
    model: Annotated[
        str | None, typer.Argument(help="A hub id, a folder, or package.module:function. Default: a built-in model.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Samples in a batch. Default: 8, or 32 texts.")] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="Tokens. Default: 128, or for texts the model's limit.")
    ] = None,
    texts: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own sentences, one on each line.")] = None,
    encoding: Annotated[
        str | None,
        typer.Option(help="Of --texts and --data. Default: UTF-8, what a byte-order mark says, or else cp1252."),
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: the model's own.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cuda. Default: cpu, or what a function returns.")] = None,
    train: Annotated[bool, typer.Option("--train", help="Time the forward and backward pass.")] = False,
    generate: Annotated[bool, typer.Option("--generate", help="Time greedy generation.")] = False,
    new_tokens: Annotated[int | None, typer.Option(min=1, help="With --generate. Default: 16.")] = None,
    candidate: Annotated[Candidate | None, typer.Option(help="The swap to measure. Default: accelerate.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Measure linearize, fitted on this text.")] = None,
    explore: Annotated[bool, typer.Option("--explore", help="Also time it in bfloat16 and in int8.")] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as a page.")] = None,
) -> None:
    """Time a model beside its accelerated copy, and say why that did or did not help."""
    if train and generate:
        raise typer.BadParameter("it excludes --train", param_hint="--generate")
    if new_tokens and not generate:
        raise typer.BadParameter("it needs --generate", param_hint="--new-tokens")
    if data and candidate is Candidate.accelerate:
        raise typer.BadParameter("it is for linearize", param_hint="--data")
    if encoding and not (texts or data):
        raise typer.BadParameter("it needs --texts or --data", param_hint="--encoding")
    check_writable(html, "--html")
    sentences, lines = (read_texts(path, encoding) if path else None for path in (texts, data))
    require("torch", "the profiler", "torch")
    from heedful._models import linearize
    from heedful._tools.diagnose.profile import loading, session
    from heedful._tools.diagnose.profile.report import PLAIN_TEXT
    from heedful._tools.diagnose.profile.subject import stand_in

    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    count = (new_tokens or 16) if generate else None
    request = loading.Request(
        batch, length, sentences, count, trust_remote_code, _say, not (train or generate), bool(data)
    )
    title = model or f"a built-in {'decoder' if generate else 'encoder'}"
    with memory_limited(device in (None, "cpu")), stages(1 + len(session.STAGES) + explore, 9) as progress:
        progress.begin("loading")
        with session.fitting(f"{title}, with its inputs, does not fit in memory"):
            baseline, inputs, other = loading.load(model, request, dtype, device)
        if (candidate or data) and other is not None:
            raise ValueError(f"--{'data' if data else 'candidate'} does not apply, because {model} returns its own")
        if candidate is Candidate.linearize and not data:
            other = linearize(stand_in("model", baseline))
        samples = lines and loading.data_from(lines, baseline, request)
        report = session.measure(
            baseline, inputs, other, train, count, progress.begin, progress.advance, explore, samples
        )
    report.title = title
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        report.print_to(Console(**PLAIN_TEXT))
    if html:
        html.write_text(report.to_html(), "utf-8")

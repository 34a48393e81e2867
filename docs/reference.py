"""Write api.md from the docstrings. As a hook of MkDocs, it gives the site their whole text and the root's pages.

python docs/reference.py
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = "heedful", "heedful.hf", "heedful.compat", "heedful.nn", "heedful.flax", "heedful.distributed"
_RESULTS = "BlockMask", "Explanation", "FallbackWarning"  # users do not make these
_ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}


def _signature(name: str, member: Any) -> str:
    signature = inspect.signature(member.__init__ if inspect.isclass(member) else member)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"]
    return name + re.sub(r"<class '([\w.]+)'>", r"\1", str(inspect.Signature(parameters)))


def _as_markdown(docstring: str) -> str:
    """Its sections, such as "Args:", become lists."""
    text, *sections = re.split(r"^(Args|Returns):\n", docstring.replace("::\n", ":\n"), flags=re.M)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = re.sub(r"\n {8,}", " ", body)
        entries = re.sub(r"^    ([\w, *]+):", r"- `\1`:", entries, flags=re.M) if title == "Args" else entries
        text += f"**{title}**\n\n" + re.sub(r"^ {4}", "", entries, flags=re.M)
    return text


def _entries(is_whole: bool) -> Iterator[str]:
    for module in map(importlib.import_module, MODULES):
        yield f"\n## `{module.__name__}`\n"
        for name in (name for name in module.__all__ if name not in _RESULTS):
            signature, docstring = _signature(name, member := getattr(module, name)), inspect.getdoc(member) or ""
            if is_whole:
                yield f"### `{name}`\n\n`{signature}`\n\n{_as_markdown(docstring)}\n"
            else:
                yield f"- `{signature}`"


def reference(is_whole: bool = False) -> str:
    return (
        "\n".join([PAGE.read_text().partition("\n\n## ")[0] + "\n", *_entries(is_whole)]).replace("\n\n\n", "\n\n")
        + "\n"
    )


def on_files(files: Any, config: Any) -> None:
    for source, target in _ROOT_PAGES.items():
        text = (PAGE.parents[1] / source).read_text()
        files.append(type(next(iter(files))).generated(config, target, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, page: Any, **others: Any) -> str:
    markdown = reference(is_whole=True) if page.file.src_uri == PAGE.name else markdown
    for source, target in _ROOT_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{source}", f"]({target}", markdown)
    return markdown


if __name__ == "__main__":
    PAGE.write_text(reference())

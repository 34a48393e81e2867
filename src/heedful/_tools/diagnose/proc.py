"""What Linux says in /proc. Elsewhere, these raise OSError."""

import re
from pathlib import Path


def field(file: str, name: str) -> str | None:
    """The first value of a `name: value` line in /proc/`file`."""
    found = re.search(rf"^{name}\s*:\s*(.+)", Path("/proc", file).read_text(), re.MULTILINE)
    return found[1] if found else None


def size(file: str, name: str) -> int:
    """In bytes, of a field that is given in kB."""
    return 1024 * int(str(field(file, name)).removesuffix(" kB"))

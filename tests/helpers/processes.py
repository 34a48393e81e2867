"""Running code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run(*arguments, **environment):
    tests = str(Path(__file__).parents[1])
    folders = [folder for folder in sys.path if folder.startswith(tests)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (*folders, os.environ.get("PYTHONPATH")))),
        **{k: str(v) for k, v in environment.items()},
    }
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=600)


def python(code, **environment):
    finished = run("-c", textwrap.dedent(code), **environment)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished

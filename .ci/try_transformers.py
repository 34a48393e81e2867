"""Run tests/helpers/any_transformers.py under other releases of Transformers, each in a folder of .versions."""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = (
    "transformers==4.57.6",  # too old to be served
    "transformers==5.17.0",  # the oldest that is served
    "transformers==5.21.1",  # its attention functions update the paged cache themselves
    "transformers",  # the newest
)
PIP_INSTALL = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"


def installed(requirement: str) -> Path:
    """A folder with those packages that this environment lacks for it. PyTorch and the rest are shared."""
    dry_run = *PIP_INSTALL, "--upgrade", "--dry-run", "--report=-", requirement
    report = json.loads(subprocess.run(dry_run, stdout=subprocess.PIPE, check=True).stdout)
    pins = sorted("{name}=={version}".format_map(each["metadata"]) for each in report["install"])
    folder = ROOT / ".versions" / ("+".join(pins) or "nothing")
    if pins and not (folder / "complete").exists():
        subprocess.run([*PIP_INSTALL, "--upgrade", "--no-deps", "--no-compile", "--target", folder, *pins], check=True)
        (folder / "complete").touch()
    return folder


def passes(requirement: str, pytest_arguments: list[str]) -> bool:
    print(f"Testing with {requirement}", flush=True)
    path = os.pathsep.join(filter(None, (str(installed(requirement)), os.environ.get("PYTHONPATH"))))
    command = sys.executable, "-m", "pytest", "--noconftest", "tests/helpers/any_transformers.py", *pytest_arguments
    environment = os.environ | {"PYTHONPATH": path, "EXPECTED_TRANSFORMERS": requirement.partition("==")[2]}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a package that the folder hides may have declared one
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--sample", metavar="TEXT", help="Test one release, which this text selects.")
    parser.add_argument("--release", help="Test this release, such as 5.24.0.")
    arguments, rest = parser.parse_known_args()
    chosen = [random.Random(arguments.sample).choice(REQUIREMENTS)] if arguments.sample else REQUIREMENTS
    if arguments.release:
        chosen = [f"transformers=={arguments.release}"]
    if failed := [requirement for requirement in chosen if not passes(requirement, rest)]:
        sys.exit(f"Failed with {', '.join(failed)}")


if __name__ == "__main__":
    main()

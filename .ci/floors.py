"""Print each dependency in pyproject.toml pinned to its floor, as a constraints file."""

import re
import sys
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"]:
    found = re.match(r"([\w-]+)>=([\d.]+)", requirement)
    if found is None:
        sys.exit(f"{requirement!r} has no floor. Give it one, as in 'name>=1.2'.")
    name, floor = found.groups()
    if name != "torch":  # CI has a small CPU build of only one version.
        print(f"{name}=={floor}")

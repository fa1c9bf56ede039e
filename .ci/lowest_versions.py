"""Prints each dependency that a user can install, pinned to its lower bound."""

import re
import tomllib
from pathlib import Path

EXTRAS = ("cluster", "cuda", "onnxruntime")

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [one for extra in EXTRAS for one in project["optional-dependencies"][extra]]
for requirement in project["dependencies"] + extras:
    print("==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()))

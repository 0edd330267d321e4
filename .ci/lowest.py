"""Prints the requirements of pyproject.toml, each pinned to the lowest release that it allows."""

import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
project = settings["project"]
extras = [
    line
    for name, lines in project["optional-dependencies"].items()
    if name not in ("lint", "peers")
    for line in lines
]
for requirement in [*settings["build-system"]["requires"], *project["dependencies"], *extras]:
    if requirement.startswith(f"{project['name']}["):
        continue
    if ">=" not in requirement.partition(";")[0]:
        raise SystemExit(f"pyproject.toml gives no lower bound for {requirement}")
    print(requirement.replace(">=", "==", 1))

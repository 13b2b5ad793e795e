"""Prints a pin for the oldest release that pyproject.toml allows of each light dependency."""

import importlib.util
import tomllib
from pathlib import Path

HEAVY = {"torch", "ray[data]"}  # too large to install a second time
FOR_DEVELOPERS = {"dev", "ecosystem"}


def floors() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = set(project["dependencies"])
    for extra, listed in project["optional-dependencies"].items():
        if extra not in FOR_DEVELOPERS:
            requirements.update(listed)
    if importlib.util.find_spec("triton") is not None:  # users have it from PyTorch, not from us
        for_developers = project["optional-dependencies"]["dev"]
        requirements.update(each.split(";")[0] for each in for_developers if "triton" in each)
    bounds = (requirement.split(">=") for requirement in requirements if ">=" in requirement)
    return sorted(f"{name}=={floor}" for name, floor in bounds if name not in HEAVY)


if __name__ == "__main__":
    print(*floors())

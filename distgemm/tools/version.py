"""Finds distgemm's own version."""

import importlib.metadata
import tomllib
from pathlib import Path


def own_version() -> str:
    try:
        return importlib.metadata.version("distgemm")
    except importlib.metadata.PackageNotFoundError:
        # A checkout that was never installed.
        settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
        return str(settings["project"]["version"])

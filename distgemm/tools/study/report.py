"""Writes what people read: `results.csv`, the plots and `report.html`."""

import importlib
from pathlib import Path

from ... import files
from . import page, tables
from .analysis import curves_of
from .results import Study

TABLE, PAGE, PLOTS = "results.csv", "report.html", "plots"
_PLOT_FILES = ("throughput", "efficiency", "speed-up-", "link-bound", "recommended")


def can_plot() -> bool:
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        return False
    return True


def write_table(folder: Path, study: Study) -> None:
    with files.blaming("the folder", folder):
        text = tables.as_csv(tables.records_of(study, curves_of(study)))
        files.replace(folder / TABLE, text.encode(errors="replace"))


def write_page(folder: Path, study: Study) -> None:
    curves, pictures = curves_of(study), None
    if can_plot():
        from . import plots

        pictures = list(plots.draw(study, curves))
    text = page.render(study, curves, tables.records_of(study, curves), pictures)
    with files.blaming("the folder", folder):
        for earlier in (folder / PLOTS).glob("*.png"):
            if earlier.name.startswith(_PLOT_FILES):  # this study may not have such a plot
                earlier.unlink()
        for picture in pictures or ():
            (folder / PLOTS).mkdir(exist_ok=True)
            files.replace(folder / PLOTS / picture.file, picture.png)
        files.replace(folder / PAGE, text.encode(errors="replace"))

"""Writes what people read: `results.csv`, the plots, and `report.html`, which stands alone."""

import base64
import importlib
from pathlib import Path

from ... import files
from . import folder as folders
from . import sizing, tables
from .analysis import curves_of
from .folder import PAGE, PLOTS, TABLE
from .results import Study


def can_plot() -> bool:
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        return False
    return True


def write_table(folder: Path, study: Study) -> None:
    text = tables.as_csv(tables.records_of(study, curves_of(study)))
    folders.check_ownership(folder)  # again, because measuring can take hours
    with files.blaming("the folder", folder):
        files.replace(folder / TABLE, text.encode(errors="replace"))


def write_page(folder: Path, study: Study) -> None:
    import jinja2

    curves, pictures = curves_of(study), []
    if can_plot():
        from . import plots

        pictures = list(plots.draw(study, curves))
    records = tables.records_of(study, curves)
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    text = templates.get_template("report.html.jinja").render(
        study=study,
        answers=sizing.answers(study, curves),
        advice=tables.advice(study, curves),
        done=[tables.point_row(each) for each in records if each["status"] == "ok"],
        failed=[tables.point_row(each) for each in records if each["status"] == "failed"],
        pictures=pictures,
        tables=tables,
        base64=base64.b64encode,
        filled_columns=lambda rows: [name for name in rows[0] if any(row[name] for row in rows)],
    )
    folders.check_ownership(folder)
    with files.blaming("the folder", folder):
        for earlier in folders.plots_in(folder):  # this study may not have such a plot
            earlier.unlink()
        for picture in pictures:
            (folder / PLOTS).mkdir(exist_ok=True)
            files.replace(folder / PLOTS / picture.file, picture.png)
        files.replace(folder / PAGE, text.encode(errors="replace"))

"""Says where each kind of point comes from, in the same words in every table and plot."""

from ..bench.case import RIGS
from .results import Study


def notes_on(study: Study) -> dict[str, str]:
    """A sentence or two for each source that the study has."""
    hardware = study.environment.get("hardware", "unknown hardware")
    machine = study.machine.name if study.machine else "unknown"
    notes = {
        "measured": f"Measured on {hardware}.",
        **{
            f"{rig} rig": f"RIG on one {hardware}, not a multi-GPU measurement. {note}"
            for rig, note in RIGS.items()
        },
        "projected": f"PROJECTED by the cost model for {machine}, not measured.",
        "projected across hosts": f"PROJECTED across hosts of {machine}: nothing validates these.",
    }
    outcomes = (*study.measured.values(), *study.projected.values())
    present = {outcome.source for outcome in outcomes}
    return {source: note for source, note in notes.items() if source in present}

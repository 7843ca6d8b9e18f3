"""An audit from its config to its results: the settings first, and then the controls that a pass would need."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from splitaudit.audits.controls import Undefended, controls_of, wanted_controls
from splitaudit.audits.duration import announce_duration
from splitaudit.audits.measures import Measurer
from splitaudit.audits.results import UNDEFENDED, AuditResults, CutVerdict
from splitaudit.audits.suite import Suite
from splitaudit.audits.verdict import judge
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import ConfigTables
from splitaudit.sweeps.cell_results import CellResults
from splitaudit.sweeps.grid import CASE, CUT
from splitaudit.sweeps.runner import Sweep
from splitaudit.sweeps.summary import summarise_cells


def run_audit(
    tables: ConfigTables, out: Path, run: Callable[[Sweep], list[CellResults]], *, quick: bool, progress: bool
) -> AuditResults:
    inputs = Inputs()
    suite = Suite(tables, inputs, quick=quick)
    limits, cells = suite.settings, suite.cells()
    sweep = Sweep([*cells, *suite.outsider_cells()], out, inputs)
    if progress:
        announce_duration(sweep.groups, suite.model_cuts, inputs)
    found = run(sweep)
    measurer, by_setting = Measurer(suite, found[len(cells) :], out), defaultdict(list)
    for each in found[: len(cells)]:
        by_setting[each.cell.point[CASE], each.cell.point[CUT]].append(each)
    measured = _with_further_training(list(map(measurer.setting, by_setting.values())), suite.plainest)
    undefended = [Undefended(setting) for setting in measured if setting.defences == UNDEFENDED]
    passing = [each for each in measured if judge(each, limits, quick=quick).verdict == "meets the limits"]
    for setting in passing:
        setting.controls = controls_of(setting, undefended, limits)
    if wanted := wanted_controls(passing, suite.valid_cuts):
        controls = run(
            Sweep([suite.control_cell(each.cut, each.names, exact=each.exact) for each in wanted], out, inputs)
        )
        undefended += [
            Undefended(measurer.setting([cell]), each.exact) for cell, each in zip(controls, wanted, strict=True)
        ]
        found += controls
        for setting in passing:
            setting.controls = controls_of(setting, undefended, limits)
    own = suite.own_defences, suite.own_cut
    return AuditResults(
        **dict(summarise_cells(found, tables, out)) | {"kind": "audit"},
        quick=quick,
        limits=limits,
        settings=[judge(setting, limits, quick=quick) for setting in measured],
        own=list(by_setting).index(own) if own in by_setting else None,
    )


def _with_further_training(settings: Sequence[CutVerdict], plainest: str) -> Sequence[CutVerdict]:
    """Training given weights further, as a client-side defence needs, can itself cost accuracy."""
    plain = {each.server_layers: each.victim_accuracy for each in settings if each.defences == plainest}
    for setting in settings:
        before, after = plain[setting.server_layers], setting.victim_accuracy
        if before is not None and after is not None:
            setting.accuracy_drop = before - after
    return settings

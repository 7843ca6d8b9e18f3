"""A candidate as a config: for its training, for its audit, and as the file that the user is given."""

import json
from pathlib import Path
from typing import Any

import tomli_w

from splitaudit.audits.prescribing.candidates import Candidate
from splitaudit.audits.results import Prescription
from splitaudit.config.derived import victim_keys
from splitaudit.config.loading import ConfigTables, copy_tables
from splitaudit.config.paths import resolve_paths
from splitaudit.config.schema import Config
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.sweeps.grid import CUT
from splitaudit_core.runtime.files import write_bytes

FOLDER, CONFIG, WEIGHTS = "prescription", "config.toml", "weights.safetensors"
HEADER = "# This setting met the limits of an audit, and met them again under the seed below.\n"
STAND_IN_NAME = "set model.module from Python"
FROM_PYTHON = "# The model came from Python: read this file with tomllib, and set model.module before you use it.\n"


def defended(tables: ConfigTables, candidate: Candidate) -> ConfigTables:
    """The user's config with this cut and these defences, and nothing trained under them yet."""
    tables = tables.copy()
    tables.values["defence"] = copy_tables(candidate.entries)
    tables.set(CUT, candidate.cut)
    tables.set("model.already_defended", False)
    if tables.values.get("training", {}).get("epochs") == 0:  # That said that the model was trained already.
        del tables.values["training"]["epochs"]
    tables.set("audit.cuts", [candidate.cut])
    tables.values["audit"].pop("stop_early", None)
    return tables


def for_training(tables: ConfigTables) -> Config:
    """It takes place where the audit does, so no other party's server sees it."""
    tables = tables.copy()
    tables.values |= {"attack": [], "inversion": []}
    return tables.config().changed(training={"mode": "frozen"}, assessment={"cost": False}, transfer=None)


def with_weights(tables: ConfigTables, victim: RunFolder) -> ConfigTables:
    """As if the user had brought this run's victim, with all that its training settled."""
    tables, plan = tables.copy(), RunPlan.read(victim.root)
    tables.change(**victim_keys(tables.copy().config(), victim.records.victim, plan.architecture.modality))
    return tables


def reseeded(tables: ConfigTables) -> ConfigTables:
    tables = tables.copy()
    tables.set("seed", int(tables.values.get("seed", 0)) + 1)
    return tables


def write_prescription(tables: ConfigTables, out: Path, setting: int) -> Prescription:
    values, folder = copy_tables(tables.values), out / FOLDER
    resolve_paths(values, tables.base)
    from_python = values["model"].pop("module", None) is not None
    if from_python:  # With no name, the file would stand for the default model.
        values["model"]["name"] = STAND_IN_NAME
    if weights := values["model"].get("weights"):
        write_bytes(folder / WEIGHTS, Path(weights).read_bytes())
        values["model"]["weights"] = WEIGHTS
    else:
        (folder / WEIGHTS).unlink(missing_ok=True)  # Those of an earlier prescription.
    text = HEADER + FROM_PYTHON * from_python + "\n" + tomli_w.dumps(_plain(values))
    write_bytes(folder / CONFIG, text.encode())
    return Prescription(setting=setting, config=f"{FOLDER}/{CONFIG}", weights=weights and f"{FOLDER}/{WEIGHTS}")


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Tables from Python may hold None, which TOML lacks and which stands for a default."""

    def without_none(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if value is not None}

    return json.loads(json.dumps(values, default=str), object_hook=without_none)

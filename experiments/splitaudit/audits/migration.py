"""Reading an audit that release 0.1 wrote. Its verdicts stay as they were given."""

import re
from typing import Any

CURVE = re.compile(r"audit-probe(-\d+)?")  # Roles were written only in the ids.


def upgraded(fields: Any) -> Any:
    limits = fields.get("limits") if isinstance(fields, dict) else None
    if not isinstance(limits, dict) or "max_gain" in limits:
        return fields
    settings = [
        setting | {"caveats": [{"text": text} for text in setting["doubts"]], "attacks": _curve(setting, fields)}
        for setting in fields["settings"]
    ]
    return fields | {"limits": limits | {"max_gain": 1.0}, "settings": settings, "lists_attacks": False}


def _curve(setting: dict[str, Any], fields: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"id": each["attack"], "name": "probe", "role": "curve", "holding": "no-data"}
        | {
            "mode": each["point"].get("training.mode", "frozen"),
            "queries": each["queries"],
            "fidelity": each["fidelity"],
        }
        for each in fields["outcomes"]
        if (each["point"]["case"], each["point"]["model.server_layers"])
        == (setting["defences"], setting["server_layers"])
        if CURVE.fullmatch(each["attack"]) and each["fidelity"] is not None
    ]

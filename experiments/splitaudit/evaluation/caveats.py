"""What a reader must know beside a figure."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, computed_field, model_validator


class Caveat(BaseModel):
    model_config = ConfigDict(frozen=True)

    text: str
    blocks: bool = True  # The figure may understate the risk, so no audit passes on it.
    of_victim: bool = False  # The victim may not be the model that the user means, so even a leak is in doubt.


class Caveated(BaseModel):
    """A record with caveats. In JSON their texts stand again as `warnings`."""

    caveats: list[Caveat] = []

    @model_validator(mode="before")
    @classmethod
    def _from_warnings(cls, fields: Any) -> Any:
        """Release 0.1 wrote only the texts."""
        if not isinstance(fields, dict):
            return fields
        others = {key: value for key, value in fields.items() if key != "warnings"}
        return {"caveats": [{"text": text} for text in fields.get("warnings", ())]} | others

    @property
    def every_caveat(self) -> list[Caveat]:
        """Its own, and those of its parts."""
        return self.caveats

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        return [caveat.text for caveat in self.every_caveat]


def distinct(caveats: Iterable[Caveat]) -> list[Caveat]:
    return list(dict.fromkeys(caveats))


def failure(title: str, error: object) -> Caveat:
    return Caveat(text=f"{title} failed, which is no sign of safety: {error}")

"""A preset's results beside the paper's."""

from typing import Any

from pydantic import BaseModel

from splitaudit.config.derived import victim_config
from splitaudit.presets.catalogue import SCALES, Preset
from splitaudit.sweeps.summary import SHARES, SweepResults


class Published(BaseModel):
    point: dict[str, Any]
    attack: str
    figure: str
    value: float  # A share is a fraction, like ours.


class Reproduction(SweepResults):
    kind: str = "reproduction"
    name: str
    title: str
    scale: str
    about_scale: str
    overrides: list[str]
    show: tuple[str, ...]
    published: list[Published]


class Listing(BaseModel):
    """What a preset needs at one scale."""

    name: str
    title: str
    data: list[str]
    trainings: int
    epochs: int  # Of those trainings together.
    attacks: int
    inversions: int


def compare(preset: Preset, summary: SweepResults) -> Reproduction:
    published = [
        Published(point=point, attack=attack, figure=figure, value=value / 100 if figure in SHARES else value)
        for point, attack, figure, value in preset.published()
    ]
    return Reproduction(
        **summary.model_dump(exclude={"kind"}),
        **preset.description.model_dump(include={"title", "show"}),
        name=preset.name,
        scale=preset.scale_name,
        about_scale=SCALES[preset.scale_name].about,
        overrides=preset.overrides,
        published=published,
    )


def listing(preset: Preset) -> Listing:
    cells = preset.cells()
    victims = [victim_config(cell.config, cell.train_at) or cell.config for cell in cells]
    epochs = {each.model_dump_json(exclude={"attack"}): each.training.epochs for each in victims}
    return Listing(
        name=preset.name,
        title=preset.description.title,
        data=list(preset.sources),
        trainings=len(epochs),
        epochs=sum(epochs.values()),
        attacks=sum(len(cell.config.attack) for cell in cells),
        inversions=sum(len(cell.config.inversion) for cell in cells),
    )

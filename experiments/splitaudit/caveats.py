"""What a reader must know beside a figure."""

from pydantic import BaseModel, ConfigDict


class Caveat(BaseModel):
    model_config = ConfigDict(frozen=True)

    text: str
    blocks: bool = True  # The figure may understate the risk, so no audit passes on it.

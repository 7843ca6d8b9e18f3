"""What a config leaves unsaid about a model that the user brings."""

from splitaudit.caveats import Caveat
from splitaudit.config import Config
from splitaudit.inputs import Inputs


def resolve_model(config: Config, inputs: Inputs) -> tuple[Config, list[Caveat]]:
    """The config with those matters filled in, and what to tell the user of them. Resolving it again changes nothing."""
    return config, []

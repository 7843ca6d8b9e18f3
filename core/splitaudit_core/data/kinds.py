"""The modalities that a party's folder can name. sources.py has their loaders."""

from typing import Annotated

from pydantic import Field

from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.data.signals.format import SignalFormat
from splitaudit_core.data.tables.format import FeatureFormat, TableFormat

AnyModality = Annotated[ImageFormat | TableFormat | FeatureFormat | SignalFormat, Field(discriminator="kind")]

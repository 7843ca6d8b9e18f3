"""How results look at Python's prompt and in a notebook."""

import html
from pathlib import Path
from typing import Self

from pydantic import BaseModel, PrivateAttr


class Shown(BaseModel):
    _report: Path | None = PrivateAttr(None)

    @property
    def headline(self) -> str:
        raise NotImplementedError

    def with_report(self, path: Path) -> Self:
        self._report = path.absolute()
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.headline}>"

    __str__ = __repr__

    def _repr_html_(self) -> str | None:
        """In a frame, so that the report's styles stay out of the notebook."""
        if not (self._report and self._report.exists()):
            return None
        page = html.escape(self._report.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'

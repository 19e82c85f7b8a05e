"""A cell's rich outputs."""

import base64
from html import escape
from typing import Any

from pydantic import Field, ValidationError

from kernelexec.models.base import Model, brief
from kernelexec.models.charts import Chart
from kernelexec.models.tables import TablePage
from kernelexec_kernel.wire import TABLE


class Image(Model):
    """A chart or a displayed picture."""

    mime_type: str
    """Its format, such as `image/png`."""
    data: str = Field(repr=False)
    """The content, in base64."""
    width: int
    """Its width in pixels."""
    height: int
    """Its height in pixels."""
    chart: Chart | None = None
    """What a Matplotlib chart shows, as data."""

    def to_bytes(self) -> bytes:
        """Returns the content of the image's file."""
        return base64.b64decode(self.data)

    def to_data_url(self) -> str:
        """Returns the image as a `data:` URL."""
        return f"data:{self.mime_type};base64,{self.data}"

    def __repr__(self) -> str:
        chart = f" chart={brief(self.chart.summary())}" if self.chart else ""
        return f"<Image {self.mime_type} {self.width}x{self.height}{chart}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        source, description = escape(self.to_data_url()), escape(self.chart.summary() if self.chart else "Image")
        return f'<img src="{source}" alt="{description}" style="display:block;max-width:100%">'


class Display(Model):
    """One rich output, with every representation that the kernel gave."""

    data: dict[str, Any]
    """The content for each MIME type, as in Jupyter. Binary formats are base64."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Jupyter's metadata for it."""
    is_result: bool = False
    """Whether this is the value of the cell's last expression."""
    display_id: str | None = None
    """The id by which a later display can replace this one."""

    @property
    def table(self) -> TablePage | None:
        """Returns the first rows of the table that this shows, if the call asked for `table_rows`."""
        try:
            return TablePage.model_validate(self.data.get(TABLE))
        except ValidationError:  # A cell can display anything under any type.
            return None

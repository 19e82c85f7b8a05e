"""What AG-Kit's tools return."""

from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from kernelexec.models import Display, ExecutionResult, Image
from kernelexec.models.outcome import remarks

Data = TypeVar("Data")


@dataclass(frozen=True)
class ToolResult(Generic[Data]):
    """What one of AG-Kit's tools returns."""

    success: bool
    """Whether the call did what was asked."""
    data: Data
    """What the tool gives back."""
    error: str | None = None
    """Why it failed, if it did."""


@dataclass(frozen=True)
class OutputMessage:
    """A line of output, without its line break."""

    line: str
    """The text."""
    error: bool = False
    """Whether the line came from stderr."""

    def __str__(self) -> str:
        return self.line


@dataclass(frozen=True)
class Result:
    """A chart, a display or the value of the last expression."""

    text: str | None = None
    """Its plain text."""
    html: str | None = field(default=None, repr=False)
    """Its HTML."""
    png: str | None = field(default=None, repr=False)
    """Its picture as PNG, in base64."""
    jpeg: str | None = field(default=None, repr=False)
    """Its picture as JPEG, in base64."""
    svg: str | None = field(default=None, repr=False)
    """Its picture as SVG."""
    is_main_result: bool = False
    """Whether it is the value of the last expression."""

    @classmethod
    def of(cls, display: Display) -> Self:
        """Returns a kernelexec display in AG-Kit's form."""
        get = display.data.get
        images = get("image/png"), get("image/jpeg"), get("image/svg+xml")
        return cls(get("text/plain"), get("text/html"), *images, is_main_result=display.is_result)


@dataclass(frozen=True)
class Execution:
    """The output of one cell. It is empty if the call was refused."""

    stdout: str = ""
    """What the cell wrote to standard output."""
    stderr: str = ""
    """What the cell wrote to standard error."""
    results: list[Result] = field(default_factory=list)
    """The rich outputs."""
    images: list[Image] = field(default_factory=list)
    """The charts and pictures."""
    notices: list[str] = field(default_factory=list)
    """These say what the output leaves out, and what became of the session's state."""

    @classmethod
    def of(cls, result: ExecutionResult) -> Self:
        """Returns a kernelexec result in AG-Kit's form."""
        results = list(map(Result.of, result.displays))
        return cls(result.stdout, result.stderr, results, result.images, remarks(result))

"""The tool that a model is offered."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from kernelexec.options import Arguments, Megabytes, Seconds


class _Settings(Arguments):
    languages: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    name: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]
    """What all of the providers allow."""
    timeout: Seconds | None
    max_memory: Megabytes | None
    network: bool | None
    instructions: str


class ToolDefinition:
    """Describes code execution to a model. A call's arguments suit `Session.run(**arguments)`.

    `timeout` (seconds), `max_memory` (MB) and `network` are told to the model; it is the executor that enforces them.
    `instructions` ends the description.
    """

    def __init__(
        self,
        languages: str | Iterable[str] = ("python",),
        *,
        name: str = "execute_code",
        timeout: float | None = None,
        max_memory: float | None = None,
        network: bool | None = None,
        instructions: str = "",
    ) -> None:
        names = [languages] if isinstance(languages, str) else languages
        settings = _Settings.check(
            languages=list(names) if isinstance(names, Iterable) else names,
            name=name,
            timeout=timeout,
            max_memory=max_memory,
            network=network,
            instructions=instructions,
        )
        self.name = name
        self.languages = tuple(dict.fromkeys(language.lower() for language in settings.languages))
        self.description = _describe(self.languages, settings)

    def __repr__(self) -> str:
        return f"ToolDefinition({self.languages!r}, name={self.name!r})"

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON schema of a call's arguments."""
        has_default = "python" in self.languages
        return {
            "type": "object",
            "properties": {
                "code": {"type": "string", "description": "The code to run."},
                "language": {
                    "type": "string",
                    "enum": list(self.languages),
                    "description": "The code's language." + (" The default is python." if has_default else ""),
                },
            },
            "required": ["code"] if has_default else ["code", "language"],
            "additionalProperties": False,
        }

    def to_anthropic(self) -> dict[str, Any]:
        return self._declare("input_schema")

    def to_openai(self) -> dict[str, Any]:
        """For the Responses API."""
        # Strict mode has no optional arguments.
        return {"type": "function", **self._declare("parameters"), "strict": False}

    def to_openai_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": self._declare("parameters")}

    def to_gemini(self) -> dict[str, Any]:
        return {"functionDeclarations": [self._declare("parametersJsonSchema")]}

    def _declare(self, schema_key: str) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, schema_key: self.parameters}


def _describe(languages: tuple[str, ...], settings: _Settings) -> str:
    sentences = [
        f"Runs code in a persistent session, like a notebook cell. Languages: {', '.join(languages)}.",
        "Variables, imports and files persist between calls, so build on earlier ones.",
        "You get back what the code prints, the value of its last expression, and any error. Long output is cut.",
        "Charts and displayed pictures are captured as images, with no need to save them.",
        "Files written in the working directory are reported by name and size.",
    ]
    if settings.timeout is not None:
        sentences.append(f"A call is stopped after {settings.timeout:.10g} seconds.")
    if settings.max_memory is not None:
        sentences.append(f"Memory is limited to {settings.max_memory:.10g} MB.")
    if settings.network is not None:
        sentences.append("The code can use the network." if settings.network else "There is no network access.")
    return " ".join([*sentences, settings.instructions]).strip()

"""The tool that a model is offered."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field

from kernelexec.options import Arguments, Megabytes, Seconds

ACTIONS = ("run", "wait", "stop")


class _Facts(Arguments):
    languages: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    name: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]
    """The pattern is what all of the providers allow."""
    timeout: Seconds | None
    max_timeout: Seconds | None
    answer_after: Seconds | None
    max_memory: Megabytes | None
    network: bool | list[str] | None
    secrets: dict[str, list[str]]
    libraries: list[str]
    programs: list[str]
    workspace_path: str | None
    mounts: list[tuple[str, bool]]
    instructions: str


class ToolDefinition:
    """Describes code execution to a model. A call's arguments suit `Session.run(**arguments)`.

    `timeout` (seconds), `max_memory` (MB) and `network` are told to the model; it is the executor that enforces them.
    So are the `libraries` and `programs` that are installed, the `workspace_path` at which code finds its working
    directory, and `mounts`: pairs of a path and whether it is writable. `instructions` ends the description.
    `secrets` has the environment variables that stand for secrets, with their hosts.
    An executor's `tool_definition()` fills in all that it knows.

    `max_timeout` adds the argument `timeout`, and `answer_after` the argument `action`. `CodeTool` serves both.
    """

    def __init__(
        self,
        languages: str | Iterable[str] = ("python",),
        *,
        name: str = "execute_code",
        timeout: float | None = None,
        max_timeout: float | None = None,
        answer_after: float | None = None,
        max_memory: float | None = None,
        network: bool | list[str] | None = None,
        secrets: Mapping[str, list[str]] | None = None,
        libraries: Iterable[str] = (),
        programs: Iterable[str] = (),
        workspace_path: str | None = None,
        mounts: Iterable[tuple[str, bool]] = (),
        instructions: str = "",
    ) -> None:
        facts = _Facts.check(
            languages=_as_list(languages),
            name=name,
            timeout=timeout,
            max_timeout=max_timeout,
            answer_after=answer_after,
            max_memory=max_memory,
            network=network,
            secrets=dict(secrets) if isinstance(secrets, Mapping) else secrets or {},
            libraries=_as_list(libraries),
            programs=_as_list(programs),
            workspace_path=workspace_path,
            mounts=_as_list(mounts),
            instructions=instructions,
        )
        self.name = name
        self.max_timeout, self.answer_after = max_timeout, answer_after
        self.languages = tuple(dict.fromkeys(language.lower() for language in facts.languages))
        self.description = _describe(self.languages, facts)

    def __repr__(self) -> str:
        return f"ToolDefinition({self.languages!r}, name={self.name!r})"

    @property
    def parameters(self) -> dict[str, Any]:
        """Returns the JSON schema of a call's arguments."""
        has_default = "python" in self.languages
        schema: dict[str, Any] = {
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
        if self.max_timeout:
            text = f"Seconds to allow for slow code, up to {self.max_timeout:.10g}."
            schema["properties"]["timeout"] = {"type": "number", "description": text}
        if self.answer_after:
            text = "The default is run. For code that is still running, wait or stop, with no code."
            schema["properties"]["action"] = {"type": "string", "enum": list(ACTIONS), "description": text}
            schema["required"] = []
        return schema

    def to_anthropic(self) -> dict[str, Any]:
        """Returns the tool's declaration for Anthropic's Messages API."""
        return self._declare("input_schema")

    def to_openai(self) -> dict[str, Any]:
        """Returns the tool's declaration for OpenAI's Responses API."""
        # Strict mode has no optional arguments.
        return {"type": "function", **self._declare("parameters"), "strict": False}

    def to_openai_chat(self) -> dict[str, Any]:
        """Returns the tool's declaration for OpenAI's Chat Completions API."""
        return {"type": "function", "function": self._declare("parameters")}

    def to_gemini(self) -> dict[str, Any]:
        """Returns the tool's declaration for the Gemini API."""
        return {"functionDeclarations": [self._declare("parametersJsonSchema")]}

    def _declare(self, schema_key: str) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, schema_key: self.parameters}


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [value]
    return list(value) if isinstance(value, Iterable) else value


def _describe(languages: tuple[str, ...], facts: _Facts) -> str:
    directory = f" ({facts.workspace_path})" if facts.workspace_path else ""
    sentences = [
        f"Runs code in a persistent session, like a notebook cell. Languages: {', '.join(languages)}.",
        "Variables, imports and files persist between calls, so build on earlier ones.",
        "You get back what the code prints, the value of its last expression, and any error. Long output is cut.",
        "Charts and displayed pictures are captured as images, with no need to save them.",
        f"The user's uploads are in the working directory{directory}. Save files for the user there, by relative path.",
    ]
    if facts.mounts:
        mounts = (f"{path} ({'writable' if writable else 'read-only'})" for path, writable in facts.mounts)
        sentences.append(f"More of the user's files are at {', '.join(mounts)}.")
    if facts.libraries and "python" in languages:
        sentences.append(f"Python libraries include {', '.join(facts.libraries)}.")
    if facts.libraries and "python" in languages and "pypdfium2" in facts.libraries:
        kinds = "a PDF or office file" if "soffice" in (facts.programs or ()) else "a PDF"
        sentences.append(f"In Python, preview(path, pages=None) shows {kinds} and lists a workbook's formula errors.")
    if facts.libraries and "python" in languages:
        sentences.append("To show how a variable or file was made, `%script NAME` prints a standalone program.")
    if facts.programs:
        sentences.append(f"Programs include {', '.join(facts.programs)}.")
    if facts.timeout is not None:
        unless = f", unless you give a longer timeout (up to {facts.max_timeout:.10g})" if facts.max_timeout else ""
        sentences.append(f"A call is stopped after {facts.timeout:.10g} seconds{unless}.")
    if facts.answer_after:
        sentences.append(
            f"If code is still running after {facts.answer_after:.10g} seconds, you get its output so far and it "
            'runs on. Then call with action "wait" or "stop".'
        )
    if facts.max_memory is not None:
        sentences.append(f"Memory is limited to {facts.max_memory:.10g} MB.")
    if facts.network and isinstance(facts.network, list):
        sentences.append(f"The code can reach only these hosts: {', '.join(facts.network)}.")
    elif facts.network is not None:
        sentences.append("The code can use the network." if facts.network else "There is no network access.")
    if keys := [f"{name} for {', '.join(hosts)}" for name, hosts in facts.secrets.items() if hosts]:
        sentences.append(
            f"These environment variables hide their values, and work as keys in HTTP requests: {'; '.join(keys)}."
        )
    return " ".join([*sentences, facts.instructions]).strip()

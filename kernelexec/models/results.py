"""What a call returns: a cell's outcome, with the forms in which programs, models and people take it."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ValidationError

from kernelexec.models.outcome import Outcome
from kernelexec.models.presenting import people, providers, text
from kernelexec.models.presenting.providers import MAX_IMAGES, for_model
from kernelexec.models.presenting.text import MAX_CHARS
from kernelexec.options import Arguments


class ExecutionResult(Outcome):
    """Everything that a cell did. A cell that failed is a result too."""

    def to_dict(self) -> dict[str, Any]:
        """Returns a plain dict that `json.dumps` accepts."""
        return self.model_dump()

    @classmethod
    def from_dict(cls, result: Mapping[str, Any]) -> Self:
        """Builds a result from what `to_dict` or an executor's `execute` has returned, or raises `OptionError`."""
        try:
            return cls.model_validate(result)
        except ValidationError as error:
            raise Arguments._refusal(error) from None

    def to_text(self, max_chars: int = MAX_CHARS) -> str:
        """Returns the account that a model reads, in at most `max_chars` characters.

        The error is the last thing to be cut.
        """
        return text.to_text(self, max_chars)

    def to_anthropic(
        self, tool_use_id: str, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES
    ) -> dict[str, Any]:
        """Returns a `tool_result` block, for the content of a user message."""
        content = for_model(self, max_chars=max_chars, max_images=max_images)
        return providers.to_anthropic(tool_use_id, *content, failed=self.status != "ok")

    def to_openai(self, call_id: str, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES) -> dict[str, Any]:
        """Returns a `function_call_output` item, for the input of the Responses API."""
        return providers.to_openai(call_id, *for_model(self, max_chars=max_chars, max_images=max_images))

    def to_openai_chat(
        self, call_id: str, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES
    ) -> list[dict[str, Any]]:
        """Returns Chat Completions messages: the tool message, then a user message if there are images.

        After parallel calls, send the tool messages of all of them before any of the user messages.
        """
        return providers.to_openai_chat(call_id, *for_model(self, max_chars=max_chars, max_images=max_images))

    def to_gemini(
        self, name: str, id: str | None = None, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES
    ) -> dict[str, Any]:
        """Returns a `functionResponse` part, for a user turn. Models before Gemini 3 need `max_images=0`."""
        content = for_model(self, max_chars=max_chars, max_images=max_images)
        return providers.to_gemini(name, id, *content, failed=self.status != "ok")

    def __repr__(self) -> str:
        return people.result_repr(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return people.result_html(self)

"""A kernel's messages, up to the result: only `ProtocolError`, or else a result that is bounded and can be shown."""

import json

from fuzz import mutation, samples
from fuzz.targets import Target
from kernelexec.kernel import messages
from kernelexec.kernel.outcome import build_result
from kernelexec.kernel.replies import Answer, CellReply
from kernelexec.kernel.transcript import Transcript
from kernelexec.models import ExecutionResult
from kernelexec_kernel.text import BoundedText
from kernelexec_kernel.wire import Message, ProtocolError

_MAX_OUTPUT = 120
_MAX_CHARS = 600


def _parse(message: Message) -> object:
    if message["type"] == "reply":
        return messages.parse_as(messages.adapter(CellReply), message)
    return messages.parse(message)


def check(data: bytes) -> bool:
    try:
        received = [_parse(message) for message in messages.MessageDecoder().feed(data)]
    except ProtocolError:
        return False
    transcript, reply = Transcript(_MAX_OUTPUT, lambda event: json.loads(event.model_dump_json())), CellReply()
    for message in received:
        if isinstance(message, messages.Output):
            transcript.receive(message)
        elif isinstance(message, CellReply):
            reply = message
    result = build_result(
        Answer(reply, 0.1),
        transcript,
        timeout=1,
        max_output=_MAX_OUTPUT,
        background=BoundedText(_MAX_OUTPUT),
        files=[],
        notices=[],
        state="kept",
        execution_count=1,
        session_id="s",
    )
    assert max(map(len, (result.output, result.errors, result.stdout, result.stderr))) <= _MAX_OUTPUT
    assert (result.status == "ok") == (result.exit_code == 0)
    strict = json.dumps(result.to_dict(), allow_nan=False, ensure_ascii=False).encode()
    assert ExecutionResult.from_dict(json.loads(strict)) == result
    assert len(result.to_text(_MAX_CHARS)) <= _MAX_CHARS
    json.dumps([result.to_anthropic("call"), repr(result), result._repr_html_()])
    return bool(received)


TARGET = Target(check, lambda: [mutation.to_lines(*each) for each in samples.CONVERSATIONS], mutation.json_lines)

"""Anthropic's Messages API and OpenAI's two on loopback, with a scripted model. They refuse what the real ones do."""

import base64
import io
import itertools
import json
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from PIL import Image

MAX_CHARS = 400_000
"""This stands for the context window."""
MAX_IMAGE_BASE64 = 5 * 2**20
"""Bedrock and Google Cloud have this limit, which is the lowest."""
MAX_IMAGE_EDGE = 2000
MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Refusal(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(message)


@dataclass
class Prompt:
    """What the model reads in one request."""

    texts: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    """The text of each tool's result."""
    images: list[Image.Image] = field(default_factory=list)
    failures: int = 0
    """The number of results that are flagged as errors."""

    def read(self, content, kinds, where):
        """Takes in a message's content, whose parts have to be of these kinds, and returns its text."""
        texts = []
        for part in blocks(content, kinds[0]):
            require(part["type"] in kinds, f"{where} cannot hold a part of type {part['type']}")
            if part["type"] == "image":
                self._read_image(part["source"]["media_type"], part["source"]["data"])
            elif url := part.get("image_url"):
                header, data = (url["url"] if part["type"] == "image_url" else url).split(",")
                self._read_image(header.removeprefix("data:").removesuffix(";base64"), data)
            else:
                texts.append(part["text"])
        self.texts += texts
        require(sum(map(len, self.texts)) <= MAX_CHARS, "prompt is too long")
        return "\n".join(texts)

    def _read_image(self, media_type, data):
        require(len(data) <= MAX_IMAGE_BASE64, "image exceeds 5 MB")
        image = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
        require(media_type in MEDIA_TYPES and image.get_format_mimetype() == media_type, f"image is not {media_type}")
        require(max(image.size) <= MAX_IMAGE_EDGE, "image has too many pixels")
        self.images.append(image)


def blocks(content, kind="text"):
    return [{"type": kind, "text": content}] if isinstance(content, str) else content or []


def new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


class Messages:
    """Anthropic's API."""

    def read(self, body):
        prompt, unanswered = Prompt(), set()
        prompt.read(body.get("system"), ["text"], "system")
        for role, messages in itertools.groupby(body["messages"], lambda message: message["role"]):
            for block in (block for message in messages for block in blocks(message["content"])):
                if block["type"] == "tool_result":
                    require(role == "user" and block["tool_use_id"] in unanswered, "tool_result without a tool_use")
                    unanswered.remove(block["tool_use_id"])
                    kinds = ["text"] if block.get("is_error") else ["text", "image"]
                    prompt.results.append(prompt.read(block.get("content"), kinds, "a tool_result with is_error"))
                    prompt.failures += bool(block.get("is_error"))
                elif block["type"] == "tool_use":
                    unanswered.add(block["id"])
                else:
                    require(role == "assistant" or not unanswered, "tool_result blocks must come first")
                    require(block.get("text", "image").strip(), "text blocks must not be blank")
                    prompt.read([block], ["text", "image"] if role == "user" else ["text"], role)
            require(role == "assistant" or not unanswered, "tool_use without a tool_result")
        return prompt

    def answer(self, text, calls):
        content = [{"type": "tool_use", "id": new_id("toolu"), "name": name, "input": given} for name, given in calls]
        return {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": "claude-sonnet-5-5",
            "content": content or [{"type": "text", "text": text}],
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }

    def stream(self, answer):
        yield {"type": "message_start", "message": answer | {"content": [], "stop_reason": None}}
        for index, block in enumerate(answer["content"]):
            if block["type"] == "text":
                empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
            else:
                empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": {"stop_reason": answer["stop_reason"]}, "usage": answer["usage"]}
        yield {"type": "message_stop"}


class ChatCompletions:
    def read(self, body):
        prompt, unanswered = Prompt(), set()
        for message in body["messages"]:
            role = message["role"]
            text = prompt.read(message.get("content"), ["text", "image_url"] if role == "user" else ["text"], role)
            if role == "tool":
                require(message["tool_call_id"] in unanswered, "a tool message must answer a preceding call")
                unanswered.remove(message["tool_call_id"])
                prompt.results.append(text)
            else:
                require(not unanswered, "tool_calls must be followed by a tool message for each")
                unanswered = {call["id"] for call in message.get("tool_calls") or ()}
        require(not unanswered, "tool_calls must be followed by a tool message for each")
        return prompt

    def answer(self, text, calls):
        functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
        made = [
            {"index": index, "id": new_id("call"), "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
        message = {"role": "assistant", "content": text, **({"tool_calls": made} if made else {})}
        return {
            "id": new_id("chatcmpl"),
            "object": "chat.completion",
            "created": 1,
            "model": "gpt-4.1",
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }

    def stream(self, answer):
        (choice,) = answer["choices"]
        for part in ({"delta": choice["message"]}, {"delta": {}, "finish_reason": choice["finish_reason"]}):
            yield answer | {"object": "chat.completion.chunk", "choices": [{"index": 0, **part}]}


class Responses:
    def read(self, body):
        prompt, unanswered, kinds = Prompt(), set(), ["input_text", "input_image"]
        for item in body["input"]:
            if item.get("type") == "function_call":
                unanswered.add(item["call_id"])
            elif item.get("type") == "function_call_output":
                require(item["call_id"] in unanswered, "no tool call found for function call output")
                unanswered.remove(item["call_id"])
                prompt.results.append(prompt.read(item["output"], kinds, "function_call_output"))
            else:
                prompt.read(item["content"], ["output_text"] if item["role"] == "assistant" else kinds, item["role"])
        require(not unanswered, "no tool output found for function call")
        return prompt

    def answer(self, text, calls):
        output = [
            {"type": "function_call", "call_id": new_id("call"), "name": name, "arguments": json.dumps(given)}
            for name, given in calls
        ]
        said = {"type": "message", "role": "assistant"}
        said["content"] = [{"type": "output_text", "text": text, "annotations": []}]
        return {
            "id": new_id("resp"),
            "object": "response",
            "created_at": 1,
            "model": "gpt-4.1",
            "status": "completed",
            "output": [{"id": new_id("item"), "status": "completed", **item} for item in output or [said]],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }


APIS = {"/v1/messages": Messages(), "/v1/chat/completions": ChatCompletions(), "/v1/responses": Responses()}


class Provider(ThreadingHTTPServer):
    """Serves all three APIs. Each turn of `script` is a text, or a list of calls as (name, arguments)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.prompts, self.paths = [], [], set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path, body = urlsplit(self.path).path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.paths.add(path)
        try:
            self.server.prompts.append(APIS[path].read(body))
        except (Refusal, KeyError, TypeError, ValueError, OSError) as refusal:
            error = {"type": "invalid_request_error", "message": repr(refusal)}
            return self.send(400, "application/json", json.dumps({"type": "error", "error": error}))
        turn = self.server.script.pop(0) if self.server.script else "Done."
        answer = APIS[path].answer(turn, []) if isinstance(turn, str) else APIS[path].answer(None, turn)
        if not body.get("stream"):
            return self.send(200, "application/json", json.dumps(answer))
        lines = (
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
            for event in APIS[path].stream(answer)
        )
        return self.send(200, "text/event-stream", "".join(lines))

    def send(self, status, content_type, text):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass

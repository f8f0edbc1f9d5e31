"""Messages, calls and tools as OpenAI, ShareGPT, TRL, Axolotl, LLaMA-Factory and ms-swift spell them."""

import json
import re
from typing import Any

from meshwright.data.conversation import Message, numbered_id
from meshwright.data.read.marks import take_mark
from meshwright.data.read.values import (
    as_list,
    as_object,
    as_text,
    column_key,
    is_empty,
    parsed,
    show,
    without_padding,
)
from meshwright.data.remarks import Remarks
from meshwright.errors import InputError

MAX_MESSAGES = 1000
MEDIA = re.compile(r"(input_)?(image|audio|video)(s|_url)?")
ONLY_TEXT = "meshwright trains on text only"

_CALL = "call"  # The role of a message whose content is a call, as JSON.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
    **dict.fromkeys(("ipython", "function", "observation", "tool_response", "function_response"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_BEFORE_CALL = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def is_padded(turns: list[Any]) -> bool:
    """Whether messages were once in a typed table, which gives the key `tool_calls` to every one of them."""
    if not all(isinstance(turn, dict) and "tool_calls" in turn for turn in turns):
        return False
    return any(is_empty(turn["tool_calls"]) and turn.get("role") != "assistant" for turn in turns)


def read_messages(turns: list[Any], first_number: int, padded: bool, remarks: Remarks) -> list[Message]:
    if first_number - 1 + len(turns) > MAX_MESSAGES:
        raise InputError(f"a conversation may have at most {MAX_MESSAGES:,} messages")
    messages: list[Message] = []
    for number, turn in enumerate(turns, first_number):
        message = _message(parsed(turn), number, padded, remarks)
        if message.role == _CALL:
            message.role = "assistant"
            # ms-swift gives a turn's text and each of its calls as messages of their own.
            if messages and messages[-1].role == "assistant" and not message.content + message.reasoning:
                if messages[-1].learned != message.learned:
                    raise InputError(f"message {number} continues a turn that has another mark; give one")
                messages[-1].calls += message.calls
                messages[-1].extra |= message.extra
                continue
        messages.append(message)
    return messages


def _message(turn: Any, number: int, padded: bool, remarks: Remarks) -> Message:
    what = f"message {number}"
    fields = {key.lower(): v for key, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    name = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if not isinstance(name, str):
        raise InputError(f"{what} needs a role and content (or from and value): {show(turn)}")
    if (role := _ROLES.get(column_key(name))) is None:
        raise InputError(f"{what} has the role {show(name)}; use system, developer, user, assistant or tool")
    message = Message(role, "", number, learned=role in ("assistant", _CALL))
    if fields:
        _read_fields(message, {key: v for key, v in fields.items() if not is_empty(v)}, padded, remarks)
    if role == _CALL:
        if isinstance(content, str) and (thought := _BEFORE_CALL.match(content)):
            message.content, content = thought[0], content[thought.end() :]
        message.calls += _calls(content, what, padded, remarks)
    elif isinstance(content, str):
        message.content += content
    elif role == "tool" and isinstance(content, dict | list | bool) and not _has_parts(content):
        message.content = json.dumps(without_padding(content, padded), ensure_ascii=False)
    elif isinstance(content, list | dict):
        _read_parts(message, content if isinstance(content, list) else [content], remarks)
    elif content is not None:
        message.content = as_text(content, what)
    elif not (message.content or message.calls or message.reasoning):
        says_null = any(key.lower() in ("content", "value") for key in turn)
        if role in ("user", "assistant") or not says_null:
            raise InputError(f"{what} needs a role and content (or from and value): {show(turn)}")
    return message


def _read_fields(message: Message, fields: dict[str, Any], padded: bool, remarks: Remarks) -> None:
    """Read all of a message but its role and content."""
    what = f"message {message.number}"
    if media := [key for key in fields if MEDIA.fullmatch(key)]:
        raise InputError(f"{what} has {media[0]}, and {ONLY_TEXT}")
    by_assistant, keys = message.learned, set(fields)
    if (mark := take_mark(fields, what)) is not None:
        if mark and not by_assistant:
            remarks.unused.update(f"messages.{key} (role {message.role})" for key in keys - set(fields))
        message.learned &= mark
    calls = [
        call
        for key in ("tool_calls", "function_call")
        for call in _calls(fields.pop(key, None), what, padded, remarks)
    ]
    thoughts = {as_text(fields.pop(key), f"{key} of {what}") for key in _REASONING if key in fields}
    if (calls or thoughts) and not by_assistant:
        raise InputError(f"{what} has calls or reasoning, which only the assistant's messages can have")
    if len(thoughts) > 1:
        raise InputError(f"{what} has different texts under {' and '.join(sorted(keys & {*_REASONING}))}")
    message.calls, message.reasoning = calls, "".join(thoughts)
    message.content = as_text(fields.pop("refusal", ""), f"refusal of {what}")
    message.extra = {key: without_padding(value, padded) for key, value in fields.items()}


def _has_parts(content: Any) -> bool:
    """Whether a tool's result is content in parts, and not data."""
    parts = map(parsed, content) if isinstance(content, list) else [content]
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in parts]
    return bool(kinds) and all(kind in _TEXT_PARTS or MEDIA.fullmatch(kind) for kind in kinds)


def _read_parts(message: Message, parts: list[Any], remarks: Remarks) -> None:
    what, marks = f"a part of message {message.number}", set()
    for part in parts:
        if not isinstance(part, dict):
            part = {"text": as_text(part, what)}
        fields = {key.lower(): value for key, value in part.items() if not is_empty(value)}
        kind = str(fields.pop("type", "text"))
        if media := [name for name in (kind, *fields) if MEDIA.fullmatch(name)]:
            raise InputError(f"{what} is {media[0]}, and {ONLY_TEXT}")
        is_reasoning = kind in _REASONING and message.role == "assistant"
        if kind not in _TEXT_PARTS and not is_reasoning:
            raise InputError(f"{what} has the type {show(kind)}; use text, or give a call in tool_calls")
        marks.add(take_mark(fields, what) is not False)
        key = next((key for key in ("text", "value", "content", kind) if key in fields), None)
        if key is None and fields:
            raise InputError(f"{what} has no text: {show(part)}")
        text = as_text(fields.pop(key), what) if key else ""
        if is_reasoning:
            message.reasoning += text
        else:
            message.content += text
        remarks.unused.update(f"messages.content.{key}" for key in fields)
    if message.learned and len(marks) > 1:
        raise InputError(
            f"only some parts of message {message.number} are marked to be learned, but a message is learned "
            "whole or not at all; mark whole messages, or give input_ids with labels"
        )
    message.learned &= all(marks)


def _calls(value: Any, what: str, padded: bool, remarks: Remarks) -> list[dict[str, Any]]:
    calls = []
    for entry in _objects(value, f"the calls of {what}"):
        call = {key: item for key, item in entry.items() if not is_empty(item)}
        if "function" in call:
            function = dict(as_object(call.pop("function"), f"a call of {what}"))
        else:
            function = {key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call}
        function = {key: item for key, item in function.items() if item is not None}
        if not isinstance(name := function.pop("name", None), str):
            raise InputError(f"a call of {what} needs a name and arguments: {show(entry)}")
        given = function.pop("arguments" if "arguments" in function else "parameters", None)
        arguments = _arguments(given, what) if isinstance(given, str) else without_padding(given, padded)
        if isinstance(given, dict) and arguments != given:
            remarks.notes.add("padded_arguments")
        remarks.unused.update(f"messages.tool_calls.{key}" for key in {*call, *function} - {"id", "type"})
        function = {"name": name, "arguments": {} if arguments is None else arguments}
        identifier = as_text(call.get("id", ""), f"a call's id in {what}")
        calls.append({"id": identifier, "type": "function", "function": function})
    return calls


def _arguments(text: str, what: str) -> Any:
    """The object that a string of arguments holds. Other text, such as a program, stays as it is."""
    value = parsed(text)
    value = parsed(value)  # Some files encode the object twice.
    if isinstance(value, dict) or value is None:
        return value
    if text.lstrip().startswith("{"):
        raise InputError(f"the arguments of a call in {what} are not valid JSON: {show(text)}")
    return text if text.strip() else None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """A list of objects, where one may stand without its list."""
    value = parsed(value)
    is_single = isinstance(value, dict) and not all(isinstance(item, list) for item in value.values())
    return [as_object(item, f"each of {what}") for item in ([value] if is_single else as_list(value, what))]


def read_tools(value: Any, padded: bool) -> list[dict[str, Any]]:
    """The tools, with each function as `{"type": "function", "function": {"name": ...}}`."""
    tools = []
    for entry in _objects(value, "tools"):
        tool = _without_nulls(without_padding(entry, padded and not isinstance(value, str)))
        if "function" in tool or ("name" in tool and tool.get("type", "function") == "function"):
            tool.pop("type", None)
            function = dict(as_object(tool.pop("function"), "a tool")) if "function" in tool else tool
            if isinstance(function.get("parameters"), str):
                function["parameters"] = parsed(function["parameters"])
            tool = {"type": "function", "function": function, **({} if function is tool else tool)}
        tools.append(tool)
    return tools


def _without_nulls(schema: Any) -> Any:
    """In a JSON schema, null has a meaning only as a default or a constant."""
    if not isinstance(schema, dict):
        return schema
    return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("default", "const")}


def pair_results(messages: list[Message]) -> None:
    """Give each call an id, and each result its call's id and name, which some spellings leave out."""
    waiting: list[dict[str, Any]] = []
    pairs = []
    for message in messages:
        if message.calls:
            waiting = list(message.calls)
        elif message.role == "tool" and waiting:
            same_id = [call for call in waiting if call["id"] == message.extra.get("tool_call_id")]
            same_name = [call for call in waiting if call["function"]["name"] == message.extra.get("name")]
            call = (same_id or same_name or waiting)[0]
            waiting = [other for other in waiting if other is not call]
            call["id"] = call["id"] or message.extra.get("tool_call_id")
            pairs.append((call, message))
    for number, call in enumerate((call for message in messages for call in message.calls), 1):
        call["id"] = call["id"] or numbered_id(number)
    for call, result in pairs:
        result.extra = {"name": call["function"]["name"], "tool_call_id": call["id"], **result.extra}

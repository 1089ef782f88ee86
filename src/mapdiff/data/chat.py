"""Parsing a prompt cell into chat messages."""

import ast
import json
import re
from typing import Any

from mapdiff.data.refusals import quoted
from mapdiff.errors import Refusal

Messages = list[dict[str, str]]

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "ai", "gpt", "chatgpt", "model", "bot"),
}
TOOL_ROLES = ("tool", "function", "function_call", "observation")
ROLE_KEYS = ("role", "from", "type", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
CHAT_KEYS = ("messages", "conversations", "conversation")  # of a chat in an object, or of its column
SHAPE = 'Write messages as JSON, such as [{"role": "user", "content": "..."}].'
# Narrow on purpose: "[1, 2] + [3]" and '{"a": 1} is valid JSON' are plain prompts.
LOOKS_LIKE_CHAT = re.compile(
    r"""\s*(\[\s*\{.*?|\{\s*)["']((role|content|from|messages|conversations?)["']\s*:"""
    r"""|(type|speaker)["']\s*:\s*["'](human|user)["'])""",
    re.S | re.I,
)
EMPTY_CHAT = re.compile(r"\s*\[\s*(\{\s*\}\s*)?\]\s*")


def parse_messages(cell: str, *, with_replies: bool = False) -> Messages:
    """Parse chat messages, or wrap plain text as one user message. Callers add file and row to refusals.

    `with_replies` allows a chat to end with a recorded reply, as in a training file, and leaves that out.
    """
    if EMPTY_CHAT.fullmatch(cell):
        raise Refusal(f"the chat is empty. Delete the row, or fill it in. {SHAPE}")
    if not LOOKS_LIKE_CHAT.match(cell):
        return [{"role": "user", "content": cell}]
    value = _literal(cell)
    if isinstance(value, dict):
        value = next((value[key] for key in CHAT_KEYS if key in value), [value])
    if not isinstance(value, list) or not value:
        raise Refusal(f"the prompt holds no messages. {SHAPE}")
    if with_replies:
        while len(value) > 1 and _role(value[-1]) in (*ROLES["assistant"], *TOOL_ROLES):
            value = value[:-1]
    messages = [_message(entry) for entry in value]
    if any(message["role"] == "system" for message in messages[1:]):
        raise Refusal("a system message comes after another message. Keep one, and put it first.")
    if messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
        raise Refusal("the chat does not end with words of the user. Remove what follows the last user turn.")
    return messages


def transcript(messages: Messages) -> str:
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)


def _literal(cell: str) -> Any:
    try:
        try:
            return json.loads(cell)
        except ValueError:
            return ast.literal_eval(cell.strip())  # DataFrame.to_csv writes lists in Python's own spelling
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise Refusal(f"{quoted(cell)} begins like chat messages but cannot be read. {SHAPE}") from None


def _field(entry: Any, keys: tuple[str, ...]) -> Any:
    fields = {str(key).lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _role(entry: Any) -> str:
    return str(_field(entry, ROLE_KEYS)).strip().lower()


def _message(entry: Any) -> dict[str, str]:
    role = _field(entry, ROLE_KEYS)
    content = _field(entry, CONTENT_KEYS)
    if isinstance(content, list):
        parts: Any = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(role, str) or not isinstance(content, str) or re.search("[\ud800-\udfff]", content):
        raise Refusal(f"the message {quoted(entry)} needs a role and text as its content. {SHAPE}")
    for usual, spellings in ROLES.items():
        if _role(entry) in spellings:
            return {"role": usual, "content": content}
    raise Refusal(f"the role {quoted(role)} is unknown. Use {', '.join(ROLES)}.")

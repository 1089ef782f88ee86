"""Parsing a prompt cell into chat messages."""

import ast
import json
import re
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.inputs.refusals import quoted

Messages = list[dict[str, str]]

ROLES = ("system", "user", "assistant")
SHAPE = 'Write messages as JSON, such as [{"role": "user", "content": "..."}].'
# Narrow on purpose: "[1, 2] + [3]" and '{"a": 1} is valid JSON' are plain prompts.
LOOKS_LIKE_CHAT = re.compile(
    r"""\s*(\[\s*\{.*?|\{\s*)["'](role|content|from|messages)["']\s*:""", re.S | re.I
)


def parse_messages(cell: str) -> Messages:
    """Parse chat messages, or wrap plain text as one user message. Callers add file and row to refusals."""
    if not LOOKS_LIKE_CHAT.match(cell):
        return [{"role": "user", "content": cell}]
    value = _literal(cell)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list) or not value:
        raise Refusal(f"the prompt holds no messages. {SHAPE}")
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


def _message(entry: Any) -> dict[str, str]:
    fields = {str(key).lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    role, content = fields.get("role"), fields.get("content")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str) or re.search("[\ud800-\udfff]", content):
        raise Refusal(f"the message {quoted(entry)} needs a role and text as its content. {SHAPE}")
    if role.strip().lower() not in ROLES:
        raise Refusal(f"the role {quoted(role)} is unknown. Use {', '.join(ROLES)}.")
    return {"role": role.strip().lower(), "content": content}

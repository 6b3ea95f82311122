"""Keeping credentials out of text that is printed or stored."""

import os
import re
from typing import Any

import orjson

SECRET_NAME = re.compile(r"(KEY|KEY_ID|TOKEN|SECRET|PASSWORD)$")
URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
URL_PASSWORD = re.compile(r"([?&;](?:password|pwd|token)=)[^&;\s]+", re.IGNORECASE)
# Shorter values are as likely to be ordinary words, which must stay readable.
SHORTEST_SECRET = 8


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= SHORTEST_SECRET and SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return URL_PASSWORD.sub(r"\1***", URL_LOGIN.sub("", text))


def plain_json(value: Any, *, may_split: bool = True) -> Any:
    """As it would be stored: JSON types only, and no credential in any text."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    try:
        return _redacted(orjson.loads(orjson.dumps(value, default=str, option=options)))
    except TypeError:  # a cycle, a tuple as a key, or an integer beyond 64 bits
        if not isinstance(value, dict) or not may_split:
            return redact(str(value))
        return {str(key): plain_json(each, may_split=False) for key, each in value.items()}


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_redacted(each) for each in value]
    return redact(value) if isinstance(value, str) else value

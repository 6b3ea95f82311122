"""Errors whose message is the whole story: commands print them with no traceback."""

import re


class ForgeError(Exception):
    """The work could not be done."""

    exit_code = 1


class BadInput(ForgeError):
    """The user can fix this. The message names the field or file, and the fix."""

    exit_code = 2


class Interrupted(ForgeError):
    """The job ends early through no fault of its own, and the run can be resumed."""


def is_utf8(text: str) -> bool:
    """Python keeps the other bytes of a name or an argument as surrogates, which nothing can store."""
    return not re.search("[\ud800-\udfff]", text)

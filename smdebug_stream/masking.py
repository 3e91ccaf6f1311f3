"""Masks secrets in text that is about to be stored or sent, such as an exception's.

A secret is the value of an environment variable whose name looks secret, or what has the form of a
credential. Mask a text before you cut it: the half of a secret that is left is not recognized.
"""

from __future__ import annotations

import functools
import json
import os
import re
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "***"
MIN_SECRET_LENGTH = 6
"""A shorter value would be found in any text."""
MIN_KEY_LENGTH = 16
"""The limit for variables with an ambiguous name such as `SORT_KEY`, which may hold no secret."""

_WORDS = r"token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|private)[_-]?key"
_SECRET_NAME = re.compile(rf"(?:{_WORDS}|secrets|_pwd|webhook|connection_string)(?![a-z])", re.I)
_KEY_NAME = re.compile(r"(?<![a-z])(?:keys?|pass|pat|auth|dsn|cookie|sas)(?![a-z])", re.I)
_HARMLESS_NAME = re.compile(
    r"_(?:file|path|dir|sock|mode|name|type)$|(?:pad|[be]os|unk|mask|sep|cls)_token", re.I
)
_QUOTE = r"""\\*["']"""
_VALUE = r"""[^\s"'\\&,;<>()\[\]{}]"""
_CREDENTIAL_AFTER = (
    r"(://)(?:[^\s/?#]{1,4096}|[\w.-]+:(?!\d+/)[^\s@]{1,256})(?=@)",  # a URL's user and password
    rf"([?&][\w.-]{{0,40}}(?:{_WORDS}|key|sig|signature|auth)=){_VALUE}+",
    rf"(hooks\.slack\.com/\w+/|/api/webhooks/|/IncomingWebhook/){_VALUE}+",
    rf"(authorization(?:{_QUOTE})?[:=] ?(?:{_QUOTE})?\w+ |bearer ){_VALUE}{{8,}}",
    rf"(--[\w-]{{0,40}}(?:{_WORDS})(?:=| |{_QUOTE}, {_QUOTE}))(?!-){_VALUE}+",
    rf"((?:{_WORDS})(?:{_QUOTE})? ?[:=] ?{_QUOTE}){_VALUE}{{8,}}",  # in source code, or JSON
    rf"((?:{_WORDS})=)(?={_VALUE}{{0,40}}\d)(?!\w+\.){_VALUE}{{8,}}",
    r"(\b)(?-i:(?:hf_|gh[pousr]_|AKIA|ASIA)[A-Za-z0-9]{16,}|(?:github_pat_|glpat-|xox.-)[\w-]{16,})",
)
"""Patterns of credentials. In each, the group is kept and the rest of the match is masked."""
_CREDENTIAL = re.compile("|".join(_CREDENTIAL_AFTER), re.I)


def masked(value: Any) -> Any:
    """Replace the secrets in a string, or in the strings nested in lists, tuples and dicts.

    >>> masked({"error": "can't fetch https://me:hunter2@example.org/a?page=2&sig=f00d"})
    {'error': "can't fetch https://***@example.org/a?page=2&sig=***"}
    """
    secrets = sorted(_AT_IMPORT | _secret_values(), key=len, reverse=True)
    return _without(secrets, value)


def _without(secrets: list[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(secrets, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without(secrets, each) for each in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, MASK)
    return _CREDENTIAL.sub(lambda found: found[found.lastindex or 0] + MASK, value)


def _secret_values() -> set[str]:
    names = filter(_min_length, list(os.environ))
    return {form for name in names for form in _forms(name, os.environ.get(name, "").strip())}


@functools.cache
def _min_length(name: str) -> int:
    """From which length this variable's value is a secret, or 0 if it never is."""
    if _HARMLESS_NAME.search(name):
        return 0
    if _SECRET_NAME.search(name):
        return MIN_SECRET_LENGTH
    return MIN_KEY_LENGTH if _KEY_NAME.search(name) else 0


@functools.lru_cache
def _forms(name: str, value: str) -> set[str]:
    """A secret value as it is, as `repr` or JSON writes it, and as a URL has it."""
    if len(value) < _min_length(name):
        return set()
    raw = os.fsencode(value)
    twice_escaped = {form for once in _escaped(value) for form in _escaped(once)}
    return {*twice_escaped, quote(raw), quote(raw, ""), quote_plus(raw)}


def _escaped(text: str) -> set[str]:
    """`repr` escapes an apostrophe only in a text that has both kinds of quote."""
    return {text, repr(text)[1:-1], repr(f'"{text}')[2:-1], json.dumps(text)[1:-1]}


_AT_IMPORT = _secret_values()
"""The secrets at import time, since a script may delete one from its environment later."""

"""Roles: the groups of a job's processes that each number their ranks from 0, as in RL.

A job with one role has the role "". Each role has its own steps, and its own instances of the
rules. Processes that take no steps, such as a driver or a generator, are judged by the steps of the
*main role*.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from .records import Event

MAX_ROLES = 64
_POLICY = re.compile(r"policy|actor|student", re.I)
_NO_POLICY = re.compile(r"critic|value|reward|discriminator", re.I)
_OF_THE_WHOLE_JOB = ("tick", "job", "signal", "stop", "system")


def main_role(roles: Iterable[str]) -> str:
    """Of the roles that train, the one that is most likely to be the policy, by its name."""
    return min(
        roles,
        key=lambda role: (bool(_NO_POLICY.search(role)), not _POLICY.search(role), role),
        default="",
    )


def group_label(attempt: int, role: str) -> str:
    """The key under which the state of one role's ranks in one attempt is stored."""
    return f"{attempt} {role}" if role else str(attempt)


def from_group_label(label: str) -> tuple[int, str]:
    attempt, _, role = label.partition(" ")
    return int(attempt), role


def with_role(role: str, text: str) -> str:
    return f"{role}: {text}" if role else text


def as_seen_by(role: str, event: Event) -> Event | None:
    """An event as the rules of a role get it, or None if it doesn't concern them.

    The failure of another role's process comes as a `crash` with no rank, and with `of_role`. It
    may be why this role's ranks go down.
    """
    if event.kind == "tick" and (role or "roles" in event.data):
        own = {name: value for name, value in event.data.items() if name != "roles"}
        data = event.data.get("roles", {}).get(role, {}) if role else own
        return replace(event, role=role, data=data)
    if event.role == role:
        return event
    if event.kind in _OF_THE_WHOLE_JOB:
        return replace(event, role=role)
    if event.kind in ("exit", "crash") and event.data.get("how") in ("exception", "vanished"):
        data = {**event.data, "of_role": event.role}
        return replace(event, kind="crash", role=role, rank=None, step=None, data=data)
    return None

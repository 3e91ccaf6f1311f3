"""Finds this process's role: the one that it was given, or else its Ray actor's class.

Every Python process of a job reads this file as it starts, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

ROLE = "SMDEBUG_STREAM_ROLE"
MAX_LENGTH = 100


def given_role() -> str:
    return _as_a_role(os.environ.get(ROLE, ""))


def actor_class() -> str:
    """Empty unless this process is a Ray actor. Ray's own, such as Ray Train's, don't count."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    actor = next(iter(getattr(worker, "actors", {}).values()), None)
    if actor is None or type(actor).__module__.startswith("ray."):
        return ""
    return _as_a_role(type(actor).__name__)


def may_have_roles() -> bool:
    """Whether this process has been given a role, or is part of a Ray job."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return bool(given_role() or getattr(worker, "connected", False))


def role_and_class() -> tuple[str, str]:
    """The role under which a rank joins, and the class that it has that from.

    An actor has none if all of its job's actors are of one class. This asks Ray's head.
    """
    if role := given_role():
        return role, ""
    own = actor_class()
    return own if own and _has_other_classes(own) else "", own


def _has_other_classes(own: str) -> bool:
    try:
        job = sys.modules["ray._private.worker"].global_worker.current_job_id
        actors = sys.modules["ray._private.state"].actors(job_id=job).values()
        names = {_as_a_role(actor["ActorClassName"].rpartition(".")[2]) for actor in actors}
    except Exception:  # a role that isn't needed does less harm than two ranks 0 with none
        return True
    return any(name != own and not name.startswith("_") for name in names)


def _as_a_role(text: str) -> str:
    return "".join(filter(str.isprintable, text)).strip()[:MAX_LENGTH]

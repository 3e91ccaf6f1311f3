"""How to reach a run's bus, and the private folder on each host where that is kept."""

from __future__ import annotations

import fcntl
import hashlib
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from ..errors import Error
from ..events.serialization import from_json, to_json
from . import network, sagemaker
from .capture import Capture

TOKEN = "SMDEBUG_STREAM_TOKEN"
BUS = "SMDEBUG_STREAM_BUS"
LINK = "SMDEBUG_STREAM_LINK"
TLS_CA = "SMDEBUG_STREAM_TLS_CA"
DISABLE = "SMDEBUG_STREAM_DISABLE"
HOME = "SMDEBUG_STREAM_HOME"
TOKEN_FILE = "_SMDEBUG_STREAM_TOKEN_FILE"
"""Names a file with the token, for launchers that would show variables in a command line."""
DEFAULT_PORT = 7461
NOWHERE = "127.0.0.1:0"
"""The address until a bus has been found. Nothing can listen there."""


def disabled() -> bool:
    return os.environ.get(DISABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def canonical_location(location: str | os.PathLike[str]) -> str:
    """Normalize a run's folder or `s3://` prefix, so that all spellings of it are equal."""
    text = os.fspath(location)
    if text[:5].lower() == "s3://":
        return "s3://" + text[5:].rstrip("/")
    return str(Path(text).expanduser().resolve())


def try_lock(file: BinaryIO | int, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock a file unless another process has. Returns whether this one holds the lock."""
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def private_folder(key: str) -> Path:
    """This user's folder for one run or bus. It is not made here, but its parent is."""
    root = Path(os.environ.get(HOME) or f"/tmp/smdebug-stream-{os.getuid()}")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = root.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise Error(f"{root} is not a folder of this user's; set {HOME} to one that is")
    return root / hashlib.sha256(os.fsencode(key)).hexdigest()[:16]


def split_address(address: str) -> tuple[str, int, bool]:
    """The host, the port, and whether to use TLS, from `[tcp://|tls://]HOST[:PORT]`."""
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        if parts.scheme in ("tcp", "tls") and parts.hostname and not parts.path.strip("/"):
            port = DEFAULT_PORT if parts.port is None else parts.port
            return parts.hostname, port, parts.scheme == "tls"
    except ValueError:
        pass
    forms = "HOST:PORT, tls://HOST:PORT, or for IPv6 [fd00::1]:7461"
    raise Error(f"{address!r} is not a bus address; write {forms}")


@dataclass(frozen=True, kw_only=True)
class Link:
    """The settings that a process needs to connect to a bus: its address, token and the like."""

    address: str
    token: str = field(repr=False)
    spool: str = ""
    """The folder for this host's spools."""
    agent: bool = False
    """Whether an agent on this host forwards the frames that a rank leaves in its spool."""
    capture: Capture = field(default_factory=Capture)
    """What to record until the bus has been reached, and has sent its own settings."""
    tls_ca: str = ""
    tls_any_name: bool = False
    """On the bus's own host, `tls_ca` is its certificate, which need not name loopback."""
    owner: int = 0
    """The pid of the process that wrote this link."""
    file: str = ""
    """Where a follower node keeps the latest address and token, since its bus may move."""

    def latest(self) -> Link:
        return (self.file and Link.load(Path(self.file))) or self

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        draft = path.with_suffix(".draft")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(to_json(self))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Link | None:
        try:
            link: Link = from_json(path.read_bytes(), cls)
        except FileNotFoundError:
            return None
        return link

    @classmethod
    def to(cls, address: str, token: str | None = None) -> Link:
        split_address(address)
        token = token or shared_token(f"the bus at {address}")
        if (authority := os.environ.get(TLS_CA, "")) and not os.path.isfile(authority):
            raise Error(f"{TLS_CA} names {authority}, which is not a file")
        spool = private_folder(address) / "spool"
        return cls(address=address, token=token, spool=str(spool), tls_ca=authority)

    @classmethod
    def from_environment(cls) -> Link | None:
        """The link that `run` left for this process, if any."""
        if os.environ.get(LINK) and (link := cls.load(Path(os.environ[LINK]))):
            return link
        address = os.environ.get(BUS) or _sagemaker_bus()
        return cls.to(address) if address else None


def shared_token(user: str) -> str:
    """The token from the environment. `user` says in the error message what needs it."""
    token = os.environ.get(TOKEN)
    if not token and os.path.isfile(path := os.environ.get(TOKEN_FILE, "")):
        token = Path(path).read_text()
    if not token:
        raise Error(f"{user} needs a token: set {TOKEN} to the same secret on every host")
    return token


def _sagemaker_bus() -> str | None:
    """The address of the bus on a SageMaker job's first host, if this is another of its hosts."""
    cluster = sagemaker.cluster()
    if cluster is None or cluster.here == cluster.first:
        return None
    return network.join(cluster.first, DEFAULT_PORT)


def link_path(location: str | os.PathLike[str]) -> Path:
    return private_folder(canonical_location(location)) / "link.json"


def live_link(location: str | os.PathLike[str]) -> Link | None:
    """The link to the bus that is writing this run, if that bus was started on this host."""
    link = Link.load(link_path(location))
    try:
        if link:
            os.kill(link.owner, 0)
    except OSError:
        return None
    return link

"""Every message between the bus and its clients, as a type. `wire` frames them.

A client opens with a hello, and the bus answers with `Welcome` or `Refusal`. Then:

    a publisher sends   `ClockOffset`, then `CatalogPage`, frames, `Heartbeat` and `Reply`
      and is sent       `FramesStored` and a `RankCommand` now and then
    a subscriber        is sent records (see `codec`), `FeedProgress` and `FeedNotice`
    a host              puts one request in its hello, and the welcome is the answer

A *frame* is a `StepHead`, an `EventHead` or a `ChunkHead` with its body. A publisher numbers its
frames, and keeps each until `FramesStored` covers its number.

Both ends of a connection are of one release. But spools of earlier releases hold frames and catalog
pages too. So a field of those keeps its name and its meaning, and a new one needs a default.
"""

from __future__ import annotations

import time
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct, field

from .. import __version__
from ..events.catalog import TensorInfo
from ..events.field_types import Count, Finite, Mode, Name, RanksLabel, Role, Shape
from ..events.phase_marks import PhaseMarks
from ..events.ranks import MAX_RANKS
from ..events.records import PHASES
from ..events.signals import NO_SIGNALS, Signals
from . import wire
from .capture import Capture
from .profiling import Window
from .roll_back import ReturnPlan, SnapshotStatus
from .wire import Kind


class Message(Struct, frozen=True, kw_only=True):
    """The base of all messages. `wire_kind` is the code that goes in the header."""

    wire_kind: ClassVar[Kind]

    def encode(self, body: bytes = b"", seq: int = 0) -> bytes:
        return wire.encode(self.wire_kind, self, body, seq)


# The handshake


class Identity(Struct, frozen=True, kw_only=True):
    """Identifies a publishing process. It opens every publisher's connection and every spool."""

    incarnation: Name
    """Random, and new for each process."""
    rank: Count
    world: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    generation: Name = ""
    """Changes when the launcher restarts its workers."""
    host: Name = ""
    pid: Count = 0
    started: Finite = 0.0
    age: Finite = 0.0
    """Seconds for which the process had run by then."""
    kind: Literal["rank", "side"] = field(default="rank", name="role")
    """A "side" is a rank's auxiliary publisher, or takes no steps itself. No step waits for it."""
    role: Role = field(default="", name="job_role")
    actor: Role = ""
    """Its class, if it is a Ray actor that was given no role. One class has one role."""


class Release(Struct, frozen=True, kw_only=True):
    """The release that sent a hello or a welcome. It is checked before the other fields."""

    release: str = "0.1.0"
    """The first release did not name itself."""


class Credentials(Release, frozen=True, kw_only=True):
    """The token and the client's role, which every hello holds beside its own fields."""

    token: str = ""
    role: str = ""


class Hello(Message, frozen=True, kw_only=True):
    """The base of the messages with which a client opens a connection."""

    wire_kind = Kind.HELLO
    role: ClassVar[str]


class PublisherHello(Hello, frozen=True, kw_only=True):
    """Opens a connection over which a process sends its steps, events and tensors."""

    role = "publisher"

    identity: Identity
    from_spool: bool = False
    """The process has ended, and its host is sending what it left behind."""
    can_move: bool = True
    """False when it can't reach the shard that a welcome named, so that the bus must relay."""


class SubscriberHello(Hello, frozen=True, kw_only=True):
    """Opens a connection that receives the run's records, and says which ones, and from where."""

    role = "subscriber"

    kinds: list[int]
    position: int | None = None
    """Where in the stream to begin. None is its end."""
    epoch: str = ""
    """The epoch in which `position` was learnt."""
    durable: int = 0
    """Where to begin if the bus has restarted since: the last position known to be stored."""
    first_step: int | None = None
    from_origin: bool = False
    """Leave out what came before the run was last resumed."""
    digests: bool = False
    """Where a step has a digest, send that in place of the whole step."""
    notices_only: bool = False
    """Send no events but "stop"."""


LaunchStage = Literal["running", "failed", "judging", "ending", "pausing", "over"]


class LaunchStatus(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The state of the job's current launch. `bus.control.retry_round` explains the stages."""

    retry: int = 0
    """0 for the first launch."""
    attempt: int = 0
    """Its first attempt."""
    stage: LaunchStage = "running"
    verdict: list[str] = []
    objection: str = ""
    """Why no launch will follow, once that is known."""
    is_stored: bool = False
    """In the answer to `AskForFailure`: whether the store holds all that the bus knows."""


class Welcome(Message, frozen=True, kw_only=True):
    """The bus's answer to a hello that it accepts."""

    wire_kind = Kind.WELCOME

    time: float
    epoch: str
    """New each time the merge actor starts."""
    capture: Capture
    out: str
    release: str = __version__

    # For a publisher
    shard: tuple[str, int] | None = None
    """The host and port to say hello to instead. An empty host is the one that was dialled."""

    # For a subscriber
    position: int = 0
    committed: int = 0

    # For a host
    ready: bool = False
    """Whether all rules are running."""
    finished: bool = False
    progress: list[int] = []
    """Counters, of which at least one rises while a finishing run makes progress."""
    ranks: list[int] = []
    """The ranks that are running."""
    awaited_followers: int = 0
    """How many follower nodes still send heartbeats, and have not said that they are leaving."""
    launch: LaunchStatus = LaunchStatus()


class Refusal(Message, frozen=True, kw_only=True):
    """The bus's answer to a client that it rejects."""

    wire_kind = Kind.REFUSED

    reason: str
    other_release: bool = False
    """The client's only fault is that its release is not the bus's."""

    @classmethod
    def for_releases(cls, client: str, bus: str) -> Refusal:
        reason = (
            f"a process of release {client:.40} can't use a bus of release {bus:.40}."
            " Install the same release of smdebug_stream everywhere"
        )
        return cls(reason=reason, other_release=True)


class SpoolHeader(Message, frozen=True, kw_only=True):
    """The first message of a spool, where a rank keeps on disk what the bus has not stored yet."""

    wire_kind = Kind.HELLO

    identity: Identity
    after: list[str] = []
    """The spools of an earlier attempt, which must reach the bus first."""


# From the bus to a rank


class FramesStored(Message, frozen=True, kw_only=True):
    """Acknowledges that all of a rank's frames through this message's number are on disk."""

    wire_kind = Kind.ACK

    ended: bool = False
    """The record of the process's exit is on disk too."""


class _Command(Message, frozen=True, kw_only=True, tag_field="do"):
    """The base of the commands that the bus sends to a rank."""

    wire_kind = Kind.COMMAND


class Configure(_Command, frozen=True, kw_only=True, tag="configure"):
    """Replace your capture settings with these."""

    capture: Capture


class PrepareStop(_Command, frozen=True, kw_only=True, tag="promise"):
    """Reply with the first step at whose end you can still stop, and wait there for `StopAt`."""


class StopAt(_Command, frozen=True, kw_only=True, tag="stop"):
    """Stop training at this step, which is the same for all ranks."""

    step: int | None
    """None cancels the stop."""
    reason: str
    grace: float = 60.0
    """Seconds for the ranks to end by themselves."""


class SendBatch(_Command, frozen=True, kw_only=True, tag="send_batch"):
    """Send the inputs of a past step, as an alert's evidence."""

    alert: str
    mode: str
    step: int
    batch: int


class SendTensor(_Command, frozen=True, kw_only=True, tag="send_tensor"):
    """Send a tensor in full from this step or the next that has it, as an alert's evidence."""

    alert: str
    tensor: str
    step: int


class StartProfile(_Command, frozen=True, kw_only=True, tag="profile"):
    """Profile some steps in detail, and send the result as a "profile" event."""

    request: str
    """An id, which comes back in that event."""
    automatic: bool
    """An alert asked for it, and not a person."""
    window: Window


class ReadAll(_Command, frozen=True, kw_only=True, tag="read_all"):
    """Read every tensor in `steps` training steps from `step` on, whatever the budget."""

    step: int
    steps: int


class TakeSnapshot(_Command, frozen=True, kw_only=True, tag="snapshot"):
    """Copy your training state as this step begins. Do first as `KeepSnapshot` would for `keep`."""

    step: int
    keep: int | None


class KeepSnapshot(_Command, frozen=True, kw_only=True, tag="keep"):
    """The snapshot of this step is sound, so the one before it may be overwritten."""

    step: int


class PrepareReturn(_Command, frozen=True, kw_only=True, tag="prepare_return"):
    """Promise the first step at whose end you can go back to a snapshot, and wait there."""

    round: str


class DecideReturn(_Command, frozen=True, kw_only=True, tag="return"):
    """Go back to a snapshot as the plan says. With no plan, the round is called off."""

    round: str
    plan: ReturnPlan | None


RankCommand = (
    Configure
    | PrepareStop
    | StopAt
    | SendBatch
    | SendTensor
    | StartProfile
    | ReadAll
    | TakeSnapshot
    | KeepSnapshot
    | PrepareReturn
    | DecideReturn
)


# From a publisher to the bus


class ClockOffset(Message, frozen=True, kw_only=True):
    """Tells the bus how far the publisher's clock is from its own."""

    wire_kind = Kind.CLOCK

    offset: Finite
    """Seconds to add to the publisher's times, to get the bus's."""


class CatalogPage(Message, frozen=True, kw_only=True):
    """Describes the tensors that later rows refer to by index."""

    wire_kind = Kind.CATALOG

    start: Count
    entries: list[TensorInfo]


class Collective(Struct, frozen=True, kw_only=True):
    """A collective operation, such as an all-reduce, that a rank has begun and that is pending."""

    group: Name
    number: Count
    """Its place among the group's collectives, which is the same on all ranks."""
    kind: Name
    size: Count
    """How many values the rank has put in."""
    line: Annotated[str, Meta(max_length=500)] = ""
    """Where the script called it. Empty if a backward pass did."""
    timeout: Finite = 0.0
    """The timeout of its process group, in seconds. 0 if that is not known."""
    deadline: Finite = 0.0
    """The value of `Heartbeat.idle` at which it will time out."""


class Heartbeat(Message, frozen=True, kw_only=True, omit_defaults=True):
    """Shows periodically that a publisher is alive, and what its training thread is doing."""

    wire_kind = Kind.HEARTBEAT

    idle: Finite | None = None
    """Seconds since the rank made progress. None from an auxiliary publisher."""
    step: Count = 0
    mode: str = "train"
    phase: str = "input"
    cpu: Finite = 0.0
    """Cores in use since the last heartbeat."""
    stack: list[str] | None = None
    """The training thread's calls, innermost last, once it has been idle for a while."""
    collective: Collective | None = None
    """The pending collective, once the rank has been idle for unusually long."""
    error: str | None = None
    """An exception that the idle thread is handling, as in a `finally`."""
    between_tasks: bool = False
    """Whether it is a Ray actor that has nothing to do."""


class Reply(Message, frozen=True, kw_only=True, omit_defaults=True):
    """A publisher's answer to a command, its snapshots' status, or its notice that it has ended."""

    wire_kind = Kind.COMMAND

    promise: Count | None = None
    """The answer to `PrepareStop`."""
    snapshots: SnapshotStatus | None = None
    may_be_killed: bool | None = None
    """From a Ray actor whose host has no agent: whether it has finished, should it now go away."""
    ended: Finite | None = None
    """Follows the last frame of a spool: when its process ended."""
    death: dict[str, Any] = {}
    """Goes with `ended`: what the host knows of a process that may have sent no exit event."""


_PhaseTimes = Annotated[tuple[Finite, ...], Meta(min_length=len(PHASES), max_length=len(PHASES))]


class StepHead(Message, frozen=True, kw_only=True):
    """One rank's step. The body holds its rows, and `Report` says what most fields mean."""

    wire_kind = Kind.STEP

    mode: Mode
    step: Count
    batch: Count = 0
    follows: bool = False
    """It holds values that were saved after the step had ended."""
    start: Finite
    duration: Finite
    phases: _PhaseTimes
    marks: PhaseMarks = ""
    clock: Annotated[str, Meta(pattern=r"^(host|cuda)\Z")] = "host"
    skipped: bool = False
    data_group: RanksLabel = ""
    samples: Count = 0
    cost: Finite = 0.0
    descheduled: Finite | None = None
    outputs_every: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    device_cost: Finite | None = None
    signals: Signals = NO_SIGNALS


class ChunkHead(Message, frozen=True, kw_only=True):
    """A chunk of a full tensor, as in `TensorChunk`. The body holds its bytes."""

    wire_kind = Kind.TENSOR

    mode: Mode
    step: Count
    batch: Count = 0
    tensor: Name
    dtype: Name
    stored_as: Annotated[str, Meta(max_length=32, pattern=r"^[A-Za-z0-9]+\Z")]
    shape: Shape
    offset: Count = 0
    alert: Name = ""


RANK_EVENTS = frozenset(
    """exit note fault dropped spans system profile saved new_optimizer loader unused origin
    skip_limit other_optimizers raised checkpoint roll_back weights tracker
    corruption""".split()
)
"""The kinds of event that a rank sends. The bus drops any other."""


class EventHead(Message, frozen=True, kw_only=True):
    """An event, as a rank sends it."""

    wire_kind = Kind.EVENT

    kind: Name
    time: Finite = field(default_factory=time.time)
    step: Count | None = None
    data: dict[str, Any] = {}
    """It reaches users as `Event.data`. Two kinds have tables, and so a fixed form, below."""


class Span(Struct, kw_only=True):
    """A named interval on a rank's timeline, such as a wait for data or a garbage collection."""

    name: Name
    category: Name
    track: Name = ""
    step: Count | None = None
    start: Finite
    duration: Finite
    args: dict[str, Any] = {}


class SpansData(Struct, frozen=True, kw_only=True):
    """The `data` of a "spans" event."""

    spans: list[Span]


class SystemData(Struct, frozen=True, kw_only=True):
    """The `data` of a "system" event: one reading of a host's CPU, memory and the like."""

    host: Name
    samples: dict[Name, Finite]


class Outgoing(NamedTuple):
    """A frame that waits to be sent, and has no sequence number yet."""

    head: StepHead | ChunkHead | EventHead
    body: bytes = b""


# From the bus to a subscriber


class FeedProgress(Message, frozen=True, kw_only=True):
    """Tells a subscriber that it has all wanted records before this message's sequence number."""

    wire_kind = Kind.ACK

    committed: int
    """Positions up to here are on disk, so they mean the same in every epoch."""


class FeedNotice(Message, frozen=True, kw_only=True, omit_defaults=True):
    """Tells a subscriber that it has missed records, or that the run has finished."""

    wire_kind = Kind.COMMAND

    missed: int = 0
    """This many records were skipped, since the subscriber was too slow."""
    finished: bool = False


# From a host to the bus


class _Request(Hello, frozen=True, kw_only=True, tag_field="do"):
    """The base of a launcher's requests. Each is a hello, and the welcome is its answer."""

    role = "host"


class AskStatus(_Request, frozen=True, kw_only=True, tag="ask"):
    """Asks only for the run's status, which every welcome holds."""

    role_of_ranks: Role | None = None
    """Whose `ranks` it is to list. By default, the main role's while any of those is running."""


class ReportEvent(_Request, frozen=True, kw_only=True, tag="event"):
    """Adds a launcher's event to the run, such as the job's exit or a signal."""

    kind: Literal["job", "signal", "fault", "startup", "crash"]
    data: dict[str, Any]
    rank: Count | None = None
    ago: Finite = 0.0
    """The event's age in seconds, since it may have waited for the bus."""


class StopJob(_Request, frozen=True, kw_only=True, tag="stop"):
    """Asks the bus to stop the training job."""

    reason: str
    grace: float
    """Seconds for the ranks to end by themselves."""
    force: bool
    """The ranks can't be asked, so they get signals at once."""
    attempt: int | None = None
    """The attempt to stop. The request is dropped if the job has been launched again since."""
    role_of_ranks: Role = ""
    """The role to stop, if it trains. Otherwise the main role is stopped."""


class FinishRun(_Request, frozen=True, kw_only=True, tag="finish"):
    """Asks the bus to end the run, once the frames that are still expected have come."""

    spools: list[str]
    """The incarnations whose spools this host still holds. The run waits for them."""
    wait_for_peers: bool
    """It also waits for ranks that are running on other hosts, and for follower nodes."""
    followers: int = 0
    """How many other tasks the job has."""
    why_absent: str = ""
    """The likely cause, for the summary, if one of those tasks never connected."""


class FollowerHeartbeat(_Request, frozen=True, kw_only=True, tag="attend"):
    """The heartbeat of a follower node, which is a task of the job that doesn't serve the bus."""

    follower: Name
    host: Name = ""
    launch: str = ""
    leaves: bool = False


class TaskReport(_Request, frozen=True, kw_only=True, tag="task"):
    """The state of one task's command, from which the bus decides whether to launch again."""

    task: Name
    host: Name
    tasks: Count
    """How many the job has, at least."""
    retry: Count = 0
    attempt: Count = 0
    """The launch's first attempt, as the bus last gave it."""
    state: Literal["running", "draining", "ready"] = "running"
    """A ready task's processes have all ended, and what they left is stored."""
    failed: bool = False
    signalled: bool = False
    objection: str = ""
    """Why this task will not start the command again."""


class AskForFailure(_Request, frozen=True, kw_only=True, tag="failure"):
    """Asks whether a launch awaits its verdict. If so, the bus first stores all that it has."""


class ReportVerdict(_Request, frozen=True, kw_only=True, tag="verdict"):
    """Tells the bus what triage says of the launch that has failed."""

    cause: str = "unknown"
    lines: list[str] = []
    objection: str = ""
    """Why the job is not to be started again. Empty if the verdict is `retry`."""


class SendToRanks(_Request, frozen=True, kw_only=True, tag="tell"):
    """Asks the bus to forward a command to some ranks."""

    ranks: list[int] | None
    """None means all ranks."""
    role_of_ranks: Role | None = None
    """None means the main role."""
    command: RankCommand


HostRequest = (
    AskStatus
    | ReportEvent
    | StopJob
    | FinishRun
    | FollowerHeartbeat
    | TaskReport
    | AskForFailure
    | ReportVerdict
    | SendToRanks
)

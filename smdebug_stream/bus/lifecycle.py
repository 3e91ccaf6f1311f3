"""How far a run is from its end. It only moves forward.

    OPEN       Ranks join, and their frames become records.
    DRAINING   The "end" event is in the stream. Frames are ignored, and the rules catch up.
    CLOSED     No record will follow. The writer is making the last files.
    FINISHED   The files are whole.

The ledger holds all but FINISHED, which the writer tells each new epoch again.
"""

from __future__ import annotations

import enum

from ..protocol.commit_metadata import CommitMetadata


class Stage(enum.Enum):
    OPEN = enum.auto()
    DRAINING = enum.auto()
    CLOSED = enum.auto()
    FINISHED = enum.auto()


_MAY_BECOME = {
    Stage.OPEN: {Stage.DRAINING},
    Stage.DRAINING: {Stage.CLOSED},
    Stage.CLOSED: {Stage.FINISHED},
    Stage.FINISHED: {Stage.FINISHED},
}


class Lifecycle:
    def __init__(self, metadata: CommitMetadata) -> None:
        self.origin = metadata.origin
        """The position at which the run was last resumed."""
        self.ended_at = metadata.ended_at
        """The position after the "end" event, once there is one."""
        if metadata.closed:
            self.stage = Stage.CLOSED
        elif metadata.ended_at is not None:
            self.stage = Stage.DRAINING
        else:
            self.stage = Stage.OPEN

    @property
    def open(self) -> bool:
        return self.stage is Stage.OPEN

    @property
    def closed(self) -> bool:
        return self.stage in (Stage.CLOSED, Stage.FINISHED)

    @property
    def finished(self) -> bool:
        return self.stage is Stage.FINISHED

    def end(self, position: int) -> None:
        self._become(Stage.DRAINING)
        self.ended_at = position

    def close(self) -> None:
        self._become(Stage.CLOSED)

    def finish(self) -> None:
        self._become(Stage.FINISHED)

    def _become(self, stage: Stage) -> None:
        if stage not in _MAY_BECOME[self.stage]:
            raise RuntimeError(f"a run that is {self.stage.name} can't become {stage.name}")
        self.stage = stage

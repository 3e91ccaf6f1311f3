"""Carries out what the bus asks of a rank.

It runs on the sender's thread, so it touches none of the job's tensors. It leaves word for the
training thread, which acts as the next step begins or ends.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..protocol import messages
from ..protocol.messages import RankCommand, Reply
from .full_tensors import FullTensors
from .lifecycle.session import Session
from .lifecycle.stop_gate import StopGate
from .notes import Notes
from .profiler.rank_profiler import Profiler
from .publisher import Publisher


@dataclass
class Commands:
    session: Session
    notes: Notes
    gate: StopGate
    publisher: Publisher
    tensors: FullTensors
    profiler: Profiler

    def obey(self, command: RankCommand) -> Reply | None:
        match command:
            case messages.Configure():
                self.session.capture = command.capture
                self.profiler.configure(command.capture.profile)
            case messages.PromiseStep():
                return Reply(promise=self.gate.promise())
            case messages.StopAt():
                self.gate.commit(command.step, command.reason)
                if (exit_handler := self.session.exit_handler) and exit_handler.stopped_exit:
                    exit_handler.stopped_exit.grace = command.grace
            case messages.SendTensor():
                self.tensors.ask(command)
            case messages.SendBatch():
                self.publisher.send_batch(command)
            case messages.StartProfile():
                with self.notes.error_guard("taking a request for a profile"):
                    self.profiler.request(command.window, command.request, command.automatic)
        return None

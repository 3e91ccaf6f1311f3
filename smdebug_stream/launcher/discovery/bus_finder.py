"""A guest's part in a job of several tasks: it finds the bus, and finds it again if it moves.

The job never waits for that. Its ranks spool, and read the link's file each time that they dial.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import queue
import socket
import threading
from pathlib import Path

from ...errors import Error
from ...protocol import network
from ...protocol.channel import Refused, ask
from ...protocol.link import TOKEN, Link, live_link, split_address
from ...protocol.messages import Attend
from ...store.files.storage import Storage
from ...store.write import claim as claims
from ...store.write.claim import Claim
from . import token_file
from .announcement import ASK_FOR_A_TOKEN
from .placement import TaskPlacement

ATTEND_SECONDS = 2.0
SEARCH_SECONDS = 0.5
ANSWER_SECONDS = 2.0


class BusFinder:
    def __init__(
        self, link: Link, placement: TaskPlacement, storage: Storage, met: Claim | None
    ) -> None:
        """`met` is the claim of the task that serves, if one has been seen."""
        self.trouble = "no other task of the job has started one"
        """Why the bus can't be reached. Empty while it can."""
        self.is_hopeless = False
        """Whether that is for want of the right token, which waiting won't bring."""
        self._link = link
        self._placement = placement
        self._storage = storage
        self._claim = met
        self._attend = Attend(follower=os.urandom(8).hex(), launch=placement.launch.id)
        self._over = threading.Event()
        threading.Thread(target=self._keep_attending, name="finder", daemon=True).start()

    def leave(self) -> None:
        self._over.set()
        if not self.trouble:
            with contextlib.suppress(Refused):
                ask(self._link, Attend(follower=self._attend.follower, leaves=True), ANSWER_SECONDS)

    def _keep_attending(self) -> None:
        while not self._over.is_set():
            if not self._answers(self._link):
                self._search()
            self._over.wait(SEARCH_SECONDS if self.trouble else ATTEND_SECONDS)

    def _answers(self, link: Link) -> bool:
        try:
            if ask(link, self._attend, ANSWER_SECONDS) is None:
                return False
        except Refused as error:
            self.trouble, self.is_hopeless = f"at {link.address}, {error}", True
            return False
        self.trouble, self.is_hopeless = "", False
        return True

    def _search(self) -> None:
        with contextlib.suppress(OSError, Error):
            self._read_the_claim()
        candidates = self._candidates()
        if self._claim and self._claim.state != "held":
            self.trouble = f"{self._claim.host} has ended the run"
        elif candidates and not self.is_hopeless:
            tried = ", ".join(link.address for link in candidates)
            self.trouble = f"it does not answer at {tried}; is that port blocked, or its host lost?"
        if found := self._first_to_answer(candidates):
            self._link = dataclasses.replace(self._link, address=found.address, token=found.token)
            with contextlib.suppress(OSError):  # the task is ending, and has removed its folder
                if not self._over.is_set():
                    self._link.save(Path(self._link.file))

    def _read_the_claim(self) -> None:
        claim = claims.latest(self._storage)
        if claim is None:
            return
        is_the_same = self._claim is not None and claim.holder == self._claim.holder
        if is_the_same or claim.is_by_another_task_of(self._placement.launch):
            self._claim = claim

    def _candidates(self) -> list[Link]:
        claim, placement = self._claim, self._placement
        out = self._storage.location
        is_here = claim is not None and claim.host == socket.gethostname()
        if is_here and (local := live_link(out)):
            return [Link(address=local.address, token=local.token)]

        addresses = list(claim.addresses) if claim else []
        if placement.first_host and (claim is None or claim.launch.task == 0):
            port = split_address(addresses[0])[1] if addresses else placement.port
            addresses.append(network.join(placement.first_host, port))
        has_file = claim is not None and claim.has_token_file
        token = token_file.read(token_file.beside(out)) if has_file else os.environ.get(TOKEN)
        if token:
            return [Link(address=address, token=token) for address in dict.fromkeys(addresses)]
        if claim and claim.addresses and claim.state == "held":
            self.trouble = f"this host has no token for it: {ASK_FOR_A_TOKEN}"
            self.is_hopeless = True
        return []

    def _first_to_answer(self, candidates: list[Link]) -> Link | None:
        """All at once, since a wrong address or name may take long to fail."""
        answers: queue.SimpleQueue[Link | None] = queue.SimpleQueue()

        def try_one(link: Link) -> None:
            with contextlib.suppress(Error, ValueError):  # no address at all
                if self._answers(link):
                    answers.put(link)
                    return
            answers.put(None)

        for link in candidates:
            threading.Thread(target=try_one, args=(link,), daemon=True).start()
        with contextlib.suppress(queue.Empty):
            for _ in candidates:
                if found := answers.get(timeout=ANSWER_SECONDS):
                    return found
        return None

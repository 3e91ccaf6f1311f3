"""Gets all ranks to agree on one step at whose end they act. The ranks' side is `StepGate`.

Every rank is asked, once a second, to promise the first step whose end it has not passed. It then
waits there for the decision, which is the latest of those steps.
"""

from __future__ import annotations

from collections.abc import Callable

PROMISE_TICKS = 6


class StepAgreement:
    """One round of asking. `decide` is called once, with None if a rank answers too late."""

    def __init__(
        self, ranks: set[int], ask: Callable[[int], None], decide: Callable[[int | None], None]
    ) -> None:
        self.silent = set(ranks)
        """The ranks that have not promised."""
        self._ask = ask
        self._decide = decide
        self._latest = 0
        self._times_asked = 0
        self._is_over = False

    def tick(self) -> None:
        """Call it to begin, and then once a second."""
        if self._times_asked == PROMISE_TICKS:
            self._end(None)
        elif not self._is_over:
            self._times_asked += 1
            for rank in list(self.silent):
                self._ask(rank)

    def promise(self, rank: int, step: int) -> None:
        self._latest = max(self._latest, step)
        self.silent.discard(rank)
        if not self.silent:
            self._end(self._latest)

    def _end(self, step: int | None) -> None:
        if not self._is_over:
            self._is_over = True
            self._decide(step)

"""Types for the fields of messages. msgspec checks their limits as a message is decoded.

Whatever passes can be stored: Arrow takes no number beyond 64 bits, and no lone surrogate.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

MAX_NAME_LENGTH = 1024
MAX_ROLE_LENGTH = 100
MAX_COUNT = 2**62
_MAX_NUMBER = 1e15
_MAX_LABEL_LENGTH = 1 << 19
_MAX_DIMENSIONS = 64

Count = Annotated[int, Meta(ge=0, lt=MAX_COUNT)]
Finite = Annotated[float, Meta(gt=-_MAX_NUMBER, lt=_MAX_NUMBER)]
Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH, pattern=r"^[^\ud800-\udfff]*\Z")]
Shape = Annotated[tuple[Count, ...], Meta(max_length=_MAX_DIMENSIONS)]
Role = Annotated[str, Meta(max_length=MAX_ROLE_LENGTH, pattern=r"^[^\x00-\x1f\ud800-\udfff]*\Z")]
RanksLabel = Annotated[str, Meta(max_length=_MAX_LABEL_LENGTH, pattern=r"^[0-9,-]*\Z")]
"""A set of ranks as `ranks.to_label` writes it, such as "0-3,8"."""
Mode = Annotated[str, Meta(pattern=r"^(eval|predict|train)\Z")]

"""These types are in `store.commit_metadata`."""

from ..store.commit_metadata import Checkpoint, CommitMarker, CommitMetadata, MergeDelta, Piece
from . import wire

__all__ = ["Checkpoint", "CommitMarker", "CommitMetadata", "MergeDelta", "Piece"]
for _each in (Checkpoint, CommitMarker):
    _each.encode = lambda self, seq=0: wire.encode(wire.Kind.STATE, self, seq=seq)  # type: ignore

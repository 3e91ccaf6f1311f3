"""The bus's way from frames to records, with no sockets: a shard, the merge and the stream."""

import copy
import json
import types

from smdebug_stream.bus.lifecycle import Lifecycle
from smdebug_stream.bus.merge.machine import Merge
from smdebug_stream.bus.shard_manager import ShardManager
from smdebug_stream.bus.stream import Sequencer, Stream
from smdebug_stream.events.catalog import Catalog
from smdebug_stream.protocol import codec, wire
from smdebug_stream.protocol.capture import Capture
from smdebug_stream.store.commit_metadata import CommitMetadata


class Merging:
    """`offer` and `advance` return the records that they have added to the stream."""

    def __init__(self, state=None):
        self._merge, self._stream = Merge(state), Stream(0)
        self.members, self.join = self._merge.members, self._merge.join
        sequencer = Sequencer(self._stream, self._merge, Catalog(), Lifecycle(CommitMetadata()))
        settings = types.SimpleNamespace(shards=None, capture=Capture())
        self._shards = ShardManager(settings, "epoch", self._merge, sequencer, None, None)
        self._on_the_shard = {}

    def restarted(self):
        """The next epoch, after a commit."""
        return Merging(json.loads(json.dumps(self._merge.delta(known=0).applied_to(None))))

    def offer(self, incarnation, frame):
        if incarnation not in self._on_the_shard:
            self._on_the_shard[incarnation] = copy.deepcopy(self.members[incarnation])
        position = self._stream.end
        self._shards.local.offer(self._on_the_shard[incarnation], frame)
        return self._since(position)

    def advance(self, now):
        position = self._stream.end
        self._shards.publish(self._merge.advance(now))
        return self._since(position)

    def _since(self, position):
        return [codec.decode(wire.decode(message)) for message in self._stream.since(position)]

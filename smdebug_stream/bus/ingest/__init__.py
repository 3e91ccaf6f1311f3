"""Accepts the ranks' connections, reads their frames, and acknowledges them.

    ranks ══▶ listener ─▶ publishers ─▶ shard ── deliveries ──▶ shard manager ─▶ merge ─▶ stream

Every rank is read by a *shard*. A job of up to 1,024 ranks has one, in the merge actor's process,
which delivers each frame at once. Its rows go into the stream, and the writer stores them.

A larger job has a shard actor for each block of ranks, which the merge actor polls. Such a shard
sends summaries, and stores its ranks' rows itself once it is told their positions in the stream.

Shards live for one epoch. If one fails, the merge actor begins a new epoch from the last commit,
just as after a crash of its own, and the ranks send again what was not acknowledged.
"""

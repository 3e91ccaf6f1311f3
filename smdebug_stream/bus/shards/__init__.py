"""Ingest that is spread over actors, for jobs of more ranks than one core can read.

    ranks ══▶ shard ── bundles ──▶ shard manager ──▶ merge ──▶ sequencer
                ▲ └─▶ pieces ◀┄┄ named by the commit             │
                └──────────── placements ◀───────────────────────┘

A shard keeps its ranks' rows. For each step it sends the merge actor a *bundle*: a copy of them or,
in a large job, a summary. As the writer takes a commit, each shard is told its bundles' positions
in the stream, their *placements*, and writes their rows as one file of the log, a *piece*.

Shards live for one epoch. If one fails, the merge actor begins a new epoch from the last commit,
just as after a crash of its own, and the ranks send again what was not acknowledged.
"""

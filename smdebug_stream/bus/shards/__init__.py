"""Ingest that is spread over actors, for jobs of more ranks than one core can read.

    ranks ══▶ shard ── bundles ──▶ fleet ──▶ merge ──▶ sequencer
                ▲ └─▶ pieces ◀┄┄ named by the commit     │
                └──────────── placements ◀───────────────┘

A shard keeps its ranks' rows, and gives the merge actor a bundle in their place. As the writer
takes a commit, each shard is told its bundles' positions, and writes them as one piece of the log.

Shards live for one epoch. If one fails, the merge actor begins a new epoch from the last commit,
just as after a crash of its own, and the ranks send again what was not acknowledged.
"""

"""The API of Amazon SageMaker Debugger (smdebug), built on top of the rest of the package.

A job that uses none of smdebug's names never imports it.

    hook                  the base of the `Hook` classes; each framework's has its own module
    config/               what to save, and when, from a hook's arguments or from JSON files
    saving/               copies those tensors from an adapter, sends them, and indexes them
    trial, stored_trial   read them back, as `Trial` and `Tensor`
    rule, live_rule       run smdebug's `Rule`, over a trial or live
    importing/            converts a folder that smdebug wrote into a run
"""

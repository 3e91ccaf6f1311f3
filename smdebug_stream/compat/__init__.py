"""The API of Amazon SageMaker Debugger (smdebug), built on top of the rest of the package.

A job that uses none of smdebug's names never imports it.

    hook, hook_settings   the base of the `Hook` classes, and one module for each framework's
    config/               what to save, and when, from a hook's arguments or from JSON files
    saving/               copies those tensors from an adapter, sends them, and indexes them
    trial/                reads them back, as `Trial` and `Tensor`
    rules/                runs smdebug's `Rule`, over a trial or live
    importing/            converts a folder that smdebug wrote into a run
"""

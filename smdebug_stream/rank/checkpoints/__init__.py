"""Follows the checkpoints that the script saves and loads: their time, and a report of each save.

`wrappers.py` is imported along with a framework, also in processes that never train, so it and
`contents.py` import only the standard library.
"""

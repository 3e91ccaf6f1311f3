"""Runs the command line as `python -m smdebug_stream`."""

from .cli import main

raise SystemExit(main())

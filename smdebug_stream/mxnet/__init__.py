"""The MXNet Gluon adapter."""

from ..compat import exported as _exported
from ..compat.exported import *  # noqa: F403
from ..compat.hook import Singleton as _Singleton
from .hook import Hook

_process = _Singleton(Hook)
get_hook, set_hook, del_hook = _process.get, _process.set, _process.delete

__all__ = ["Hook", "del_hook", "get_hook", "set_hook", *_exported.__all__]

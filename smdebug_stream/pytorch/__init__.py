"""The PyTorch adapter (see `adapter.py`), and smdebug's hook API for it.

The API's names are imported on first use, so a job that makes no hook never imports `compat/`.
"""

from typing import TYPE_CHECKING

from .. import lazy_exports

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "set_hook",
]

if TYPE_CHECKING:
    from ..compat.exported import (
        Collection,
        CollectionKeys,
        ReductionConfig,
        SaveConfig,
        SaveConfigMode,
        create_trial,
        modes,
    )
    from ..compat.pytorch import Hook, del_hook, get_hook, set_hook
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {"..compat.pytorch": ("Hook", "del_hook", "get_hook", "set_hook")},
        default="..compat.exported",
    )

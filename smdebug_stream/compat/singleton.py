"""The process's hook of one framework, for `get_hook`, `set_hook` and `del_hook`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ..rank.hook import BaseHook
from .config import hook_config
from .exceptions import SMDebugTypeError


class Singleton:
    def __init__(self, from_json_file: Callable[[str | None], BaseHook]) -> None:
        self._from_json_file = from_json_file
        self._hook: BaseHook | None = None
        self._was_set = False
        """False if it is the hook only for having been made last."""

    def get(self, json_config_path: str | None = None, create_if_not_exists: bool = False) -> Any:
        """The hook that was made or set last, or else one that is made from smdebug's JSON file.

        It is None if there is neither, or if USE_SMDEBUG is false.
        """
        if hook_config.turned_off():
            return None
        is_spent = self._hook is not None and self._hook._is_closed and not self._was_set
        if create_if_not_exists and (self._hook is None or is_spent):
            if not (json_config_path or os.path.exists(hook_config.default_path())):
                return None
            self.set(self._from_json_file(json_config_path))
        return self._hook

    def set(self, custom_hook: Any) -> None:
        if not isinstance(custom_hook, BaseHook):
            raise SMDebugTypeError(f"set_hook needs a hook, not {custom_hook!r:.60}")
        self._hook = custom_hook
        self._was_set = True

    def made(self, hook: BaseHook) -> None:
        self._hook = hook
        self._was_set = False

    def delete(self) -> None:
        self._hook = None

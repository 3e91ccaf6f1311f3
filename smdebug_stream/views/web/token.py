"""Keeps the page's token in a private file, so that pages and links outlive their server."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence

from ...protocol.link import private_folder
from ...store.files.storage import storage_at

TOKEN_LENGTH = 32


def token_for(places: Sequence[str], renew: bool = False) -> str:
    """Each set of places has its own, so a link that was shared opens no other runs later."""
    locations = sorted({storage_at(place).location for place in places})
    path = private_folder("\0".join(["ui", *locations])).with_suffix(".token")
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
        token = file.read()
        if renew or len(token) != TOKEN_LENGTH:
            token = secrets.token_hex(TOKEN_LENGTH // 2)
            file.seek(0)
            file.write(token)
            file.truncate()
    return token

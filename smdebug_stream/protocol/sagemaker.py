"""Reads the hosts of a SageMaker job. The first one serves the bus, and the others join it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import Error


class Cluster(NamedTuple):
    """The hosts of a SageMaker job, and which of them this is."""

    hosts: list[str]
    here: str

    @property
    def first(self) -> str:
        return self.hosts[0]


def cluster(variables: Mapping[str, str] = os.environ) -> Cluster | None:
    """The job's hosts. None outside SageMaker, and for a job of one host."""
    listed, here = variables.get("SM_HOSTS"), variables.get("SM_CURRENT_HOST")
    if not listed or not here:
        return None
    try:
        hosts = json.loads(listed)
    except ValueError:
        hosts = None
    if not isinstance(hosts, list) or here not in hosts:
        raise Error(
            f"SM_HOSTS must be a JSON list that holds SM_CURRENT_HOST ({here}), not {listed!r:.200}"
        )
    return Cluster(list(map(str, hosts)), here) if len(hosts) > 1 else None

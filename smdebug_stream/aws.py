"""Makes boto3 clients with a timeout, using boto3's own credentials and `AWS_ENDPOINT_URL`."""

from __future__ import annotations

import os
from typing import Any


def client(service: str, timeout: float, attempts: int = 1, region: str | None = None) -> Any:
    """Make a client. With no `region`, `AWS_REGION` comes first, as for AWS's command line.

    It is the variable that SageMaker sets. boto3 by itself reads only `AWS_DEFAULT_REGION` and the
    user's profile.
    """
    import boto3
    from botocore.config import Config

    session = boto3.Session(region_name=region or os.environ.get("AWS_REGION") or None)
    retries = {"mode": "standard", "total_max_attempts": attempts}
    return session.client(
        service, config=Config(connect_timeout=timeout, read_timeout=timeout, retries=retries)
    )

"""boto3 clients, with boto3's own credentials, region and `AWS_ENDPOINT_URL`."""

from __future__ import annotations

from typing import Any


def client(service: str, timeout: float, attempts: int = 1) -> Any:
    import boto3
    from botocore.config import Config

    retries = {"mode": "standard", "total_max_attempts": attempts}
    return boto3.Session().client(
        service, config=Config(connect_timeout=timeout, read_timeout=timeout, retries=retries)
    )

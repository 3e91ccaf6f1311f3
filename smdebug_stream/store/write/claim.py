"""Moving to `lease`."""

from .lease import Launch
from .lease import LeaseRecord as Claim
from .lease import latest_record as latest

__all__ = ["Claim", "Launch", "latest"]

"""The JAX adapter. JAX has no hooks, so a script wraps its Optax optimizer in `watch`."""

from .transformation import watch

__all__ = ["watch"]

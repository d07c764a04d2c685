"""Where users find keys for the packages that they compile."""

from atoll.store.signing import generate_keys

__all__ = ["generate_keys"]

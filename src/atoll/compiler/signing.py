"""Where users find keys for the packages that they compile."""

from atoll.keys import generate_keys

__all__ = ["generate_keys"]

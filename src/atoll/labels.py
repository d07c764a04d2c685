"""Label files."""

from atoll.tasks.labels import parse_labels

__all__ = ["parse_labels"]

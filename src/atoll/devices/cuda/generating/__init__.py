"""From a graph to PTX. `generator.py` reads from top to bottom."""

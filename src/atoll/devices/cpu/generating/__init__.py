"""The half of the cpu device that writes machine code. `generator` reads from top to bottom."""

"""The tables that say where SAMPLE_FRAME reads a frame. Their sizes depend only on the image that it gives.

A pixel of that image is the sum of some *taps*, each a bilinear sample of the first plane, put through a
colour matrix. The first plane holds whole pixels, or luma. Chroma is the nearest byte of each other plane.
"""

MAX_TAPS = 8  # Along each axis.
WINDOW = 8  # Bytes that are read at once, which hold two neighbouring pixels.
MATRIX_BITS = 20  # After the binary point.


class Row:
    """int32 [height, MAX_TAPS, COUNT]: where rows start in the planes, in bytes.

    `FRACTION` is the bottom row's weight, out of 256. Where the first tap's is negative, the row is padding.
    """

    TOP, BOTTOM, FRACTION, SECOND, THIRD, COUNT = range(6)


class Column:
    """int32 [MAX_TAPS, COUNT, width]: where in its row a window starts, and a byte of chroma lies.

    `LEFT` and `RIGHT` are the bits of the window that precede each pixel, and `FRACTION` is as for a row.
    """

    START, LEFT, RIGHT, FRACTION, CHROMA, COUNT = range(6)


class Setting:
    """int32 [COUNT]. The matrix has a row for each channel: three factors, and what to add."""

    TAPS_DOWN, TAPS_ACROSS, CHROMA, FILL, MATRIX = range(5)
    COUNT = MATRIX + 12

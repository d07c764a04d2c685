"""The kernels, each written once against the vector language."""

"""Frames and sounds in, findings out: what a model is to be given, and what its outputs mean."""

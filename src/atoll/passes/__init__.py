"""From a model as it was stored to the pure graph that devices are given."""

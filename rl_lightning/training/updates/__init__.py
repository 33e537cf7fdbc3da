"""From a loss to new weights: gradient, all-reduce, clipping and optimiser step."""

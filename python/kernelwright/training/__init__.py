"""The workers of `optimize --train`, which gives one file with a forward and a backward pass."""

"""What Equinox and Flax NNX models need around a trace. Neither library is ever imported here."""

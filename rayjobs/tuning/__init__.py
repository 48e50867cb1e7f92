"""Sweeps: what to try next, what to prune, and the Ray Tune glue."""

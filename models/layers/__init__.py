"""Layers and losses that workloads share."""

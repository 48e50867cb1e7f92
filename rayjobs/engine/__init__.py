"""The shared training function. It never imports Ray, and never asks which workload it runs."""

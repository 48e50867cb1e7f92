"""One folder per workload, and the layers they share."""

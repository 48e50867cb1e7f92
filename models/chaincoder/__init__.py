"""ChainCoder: coarse-to-fine program synthesis from a statement and examples."""

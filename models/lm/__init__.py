"""Language models over words or subwords."""

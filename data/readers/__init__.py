"""Readers turn files into raw records."""

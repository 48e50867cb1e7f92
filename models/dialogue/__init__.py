"""Adversarial reply generation: a generator and a discriminator that share a memory of the utterance."""

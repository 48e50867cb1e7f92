"""Machine translation with an encoder-decoder Transformer."""

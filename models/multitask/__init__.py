"""One BERT-style backbone with heads for question answering, masked language modelling and classification."""

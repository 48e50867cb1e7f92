"""What drives the engine: the calling process, or workers on Ray."""

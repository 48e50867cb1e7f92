"""What each kind of head reads, learns and predicts."""

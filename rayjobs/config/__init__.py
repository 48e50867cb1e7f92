"""Reading, checking and writing configs. Nothing here imports torch or Ray."""

"""`report`: one self-contained HTML page about a run or a sweep. Nothing here imports torch or Ray."""

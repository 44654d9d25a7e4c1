"""Checkpoints of any tree of arrays: `shunter.Checkpoints`."""

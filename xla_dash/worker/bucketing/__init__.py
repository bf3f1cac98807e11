"""Pads batches to a few shapes, where a rehearsal on the host shows that the result stays the same."""

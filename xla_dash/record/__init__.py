"""The run format: its schema, an append-only writer and an incremental reader. See docs/run-format.md."""

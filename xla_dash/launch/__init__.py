"""Starts, supervises and stops workers. Only the warm parent imports torch."""

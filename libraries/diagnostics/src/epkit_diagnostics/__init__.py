"""Trace files, their summaries, and the live channel. Users import `epkit.diagnostics`."""

"""Profiles, trace files, their summaries, and the live channel. Users import `epkit.diagnostics`.

Core finds the two listeners here, `Profiler` and `Channel`, through entry points.
"""

"""Rewrites of operators into simpler ones. docs/decompositions.md describes them.

Each family's file has rules, which write their nodes through `builder`. A rule goes down one level
only, so that a provider keeps every operator that it has.
"""

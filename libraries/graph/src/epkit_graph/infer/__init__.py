"""Inferring types and shapes, folding constants, and rewriting graphs."""

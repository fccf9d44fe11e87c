"""Operators that move elements without looking at them."""

from epkit_cpu._registry import direct

direct("Transpose")

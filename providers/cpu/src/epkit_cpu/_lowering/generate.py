"""Operators that make a tensor from a few numbers."""

from epkit_cpu._registry import direct

direct("ConstantOfShape", "EyeLike", "OneHot", "Range")

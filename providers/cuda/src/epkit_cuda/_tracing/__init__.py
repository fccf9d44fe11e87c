"""Turning operators into kernel launches. Nothing here touches a device.

Work is put off for as long as possible. Rearranging a tensor only changes its strides, elementwise
operators are collected into one expression, and a product is not launched until its bias and its
activation are known. Sizes that differ from run to run are `symbols`, which behave as ints.
"""

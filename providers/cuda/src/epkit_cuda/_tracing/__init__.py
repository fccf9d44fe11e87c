"""Turning operators into kernel launches, for concrete shapes. Nothing here touches a device.

Work is put off for as long as possible. Rearranging a tensor only changes its strides, elementwise
operators gather into one expression, and a product waits for its bias and activation.
"""

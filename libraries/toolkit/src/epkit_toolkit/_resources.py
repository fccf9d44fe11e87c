"""For providers that hold native resources or write files."""

from epkit_graph.support.files import whole_file
from epkit_graph.support.lifetime import when_collected

__all__ = ["when_collected", "whole_file"]

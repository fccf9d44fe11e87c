"""For providers that hold native resources or write files."""

from epkit_graph.support.files import whole_file
from epkit_graph.support.lifetime import when_collected
from epkit_graph.support.sharing import once_per_weight

__all__ = ["once_per_weight", "when_collected", "whole_file"]

"""From a graph to a plan: who takes which node, in which partitions, compiled to what."""

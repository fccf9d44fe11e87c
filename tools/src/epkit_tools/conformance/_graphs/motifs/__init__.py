"""What models are made of, one family to a file.

A motif takes a builder and a tensor, adds nodes, and gives their result. `chance.choose` picks
among the ways in which exporters write it. `chance.usually` and `chance.deviates` make near misses.
"""

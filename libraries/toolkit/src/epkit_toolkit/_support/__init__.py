"""`SupportTable`: what a provider takes, stated once for claims, refusals, runs and docs."""

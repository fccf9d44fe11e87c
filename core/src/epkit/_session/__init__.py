"""Sessions: options, feeds, running a plan, and failing over."""

"""Real models, and the timing of epkit beside its peers. Not part of any distribution."""

"""Finding providers, checking them against the contract, and opening them for a session."""

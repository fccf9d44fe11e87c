"""The core of epkit: sessions, placement, and the SDK for writing providers."""

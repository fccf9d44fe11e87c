"""What the native code of several packages shares: the platform layer, and building wheels."""

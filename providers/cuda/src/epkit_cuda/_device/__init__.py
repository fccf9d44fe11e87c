"""The GPU, through the driver API: its context, memory, streams and graphs."""

"""Running plans: feeds, control flow, copies between devices, and failover."""

"""The SQL reward: runs a query and the gold query, and compares their rows."""

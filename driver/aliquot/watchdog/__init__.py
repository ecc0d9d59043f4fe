"""Reports GPU use that no limit stopped, and evicts the offender where the admin has asked for that."""

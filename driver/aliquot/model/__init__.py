"""Values and rules. Nothing here touches a file, a clock or the network."""

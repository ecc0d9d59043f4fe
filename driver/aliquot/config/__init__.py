"""The node's config file."""

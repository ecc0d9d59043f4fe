"""Errors whose text is meant for users."""


class AliquotError(Exception):
    """A failure whose message names its cause and, where there is one, the remedy."""


class Overlap(AliquotError):
    """The scheduler gave a claim something that another claim still holds."""

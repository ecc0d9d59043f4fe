"""What the harness raises."""


class HarnessError(Exception):
    """The cluster, or something on it, did not do what was asked."""


class UnsupportedHostError(HarnessError):
    """This machine cannot run the cluster. The message says what it needs."""

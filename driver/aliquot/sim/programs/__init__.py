"""Stand-ins for NVIDIA's programs.

This package is copied into each simulated host and runs there without Aliquot, so it imports only
itself and the standard library. A node may run a hundred MPS daemons: their modules stay clear of
the slow imports (dataclasses, json, pathlib, typing).
"""

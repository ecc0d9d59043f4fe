"""Files, locks, processes, threads and logs, as every other layer needs them."""

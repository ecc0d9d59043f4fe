"""The commands, and the only place where parts are chosen and wired."""

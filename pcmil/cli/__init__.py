"""The `pcmil` command."""

"""The `jdist` command."""

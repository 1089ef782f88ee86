"""One module for each `mapdiff` command."""

"""The command line: `app` declares the commands, and a module carries out each."""

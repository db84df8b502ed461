"""The `dinodepth` command, with one subpackage per subcommand."""

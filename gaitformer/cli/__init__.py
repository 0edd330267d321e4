"""The `gaitformer` command: one thin module per subcommand."""

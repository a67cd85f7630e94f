"""One module per subcommand. Its function `run_command` is registered under the module's name."""

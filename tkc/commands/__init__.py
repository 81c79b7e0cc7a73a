"""What the subcommands of `tkc` do, once cli.py has read their options."""

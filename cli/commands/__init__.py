"""The subcommands of `ngramd`, and the flags that they share."""

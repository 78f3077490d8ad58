"""`python -m ngramd.cli` is the `ngramd` command."""

from ngramd.cli.main import main

main(prog_name="ngramd")

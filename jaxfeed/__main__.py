"""`python -m jaxfeed` is the `jaxfeed` command."""

from jaxfeed import cli

cli.main()

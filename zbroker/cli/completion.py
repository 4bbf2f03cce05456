"""`zbroker completion`: prints the shell completion script."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the shell completion script for commands and destinations.

    For bash, add this to ~/.bashrc: eval "$(zbroker completion bash)"
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(context.find_root().command, {}, "zbroker", "_ZBROKER_COMPLETE").source())

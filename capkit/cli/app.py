"""The subcommands of `capkit`, as Typer parses them.

Each subcommand imports what it needs only when it runs, which keeps `capkit --help` quick.
"""

import re
import shlex
from collections import Counter, defaultdict
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from capkit import __version__
from capkit.cli import bench, caption, compare, evaluate, export, extract, info, serve, train
from capkit.errors import CapkitError


class Command(TyperCommand):
    """What all subcommands share: their help, and a check of their options."""

    def get_short_help_str(self, limit: int = 0) -> str:
        """Return the whole first paragraph of the help, where Typer would cut it off."""
        return " ".join((self.help or "").partition("\n\n")[0].split())

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the options under their `rich_help_panel`, which Typer does only in its boxed, slower help."""
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record:
                default_title = "Arguments" if parameter.param_type_name == "argument" else "Options"
                title = getattr(parameter, "rich_help_panel", None) or default_title
                usage = re.sub(r"<list\[(\w+)\]>", r"<\1>", record[0])
                groups[title].append((usage, record[1]))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Print the example as it is written, so that it can be pasted."""
        if self.epilog:
            formatter.write(f"\n{self.epilog}\n")

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a second value for an option that takes one, where Typer would drop the first, and a stray word."""
        _, strays, given = self.make_parser(ctx).parse_args(list(args))
        takes_a_model = any(parameter.name == "model" for parameter in self.params)
        if strays and takes_a_model and not ctx.resilient_parsing:
            stray = shlex.quote(strays[0])
            raise CapkitError(f"{stray} follows no option. If it is a model, write --model {stray}.")
        for parameter, count in Counter[Any](given).items():
            if count > 1 and not (parameter.multiple or parameter.is_flag or ctx.resilient_parsing):
                raise CapkitError(f"{parameter.opts[0]} is given {count} times, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(epilog=caption.EXAMPLE)(caption.caption)
app.command(epilog=extract.EXAMPLE)(extract.extract)
app.command(epilog=train.EXAMPLE)(train.train)
app.command("eval", epilog=evaluate.EXAMPLE)(evaluate.evaluate)
app.command(epilog=compare.EXAMPLE)(compare.compare)
app.command(epilog=export.EXAMPLE)(export.export)
app.command(epilog=serve.EXAMPLE)(serve.serve)
app.command(epilog=info.EXAMPLE)(info.info)
app.add_typer(bench.app, name="bench")
for command in (*app.registered_commands, *bench.app.registered_commands):
    command.cls = Command


def _print_version(requested: bool) -> None:
    if requested:
        print(f"capkit {__version__}")
        raise typer.Exit


@app.callback(epilog="Example: capkit caption photo.jpg\n\nEach command has its own --help.")
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train, evaluate, export and run fast image captioners."""

"""The `nanotrain` command, which lists and runs the others."""

import sys

from nanotrain import cli
from nanotrain.common import __version__, console, did_you_mean
from nanotrain.config.settings import COMMANDS


def main() -> int:
    name, *flags = sys.argv[1:] or ["--help"]
    if name == "help" and flags:
        name, flags = flags[0], ["--help"]
    if name in COMMANDS:
        return cli.run(name, flags)
    if name == "--version":
        print(f"nanotrain {__version__}")
    elif name in ("-h", "--help", "help"):
        lines = [f"  {name:<10}{str(kind.__doc__).partition('.')[0]}." for name, kind in COMMANDS.items()]
        print("usage: nanotrain COMMAND [flags]\n", *lines, "\n`nanotrain COMMAND --help` lists its flags.", sep="\n")
    else:
        cure = did_you_mean(name, COMMANDS) or f"They are: {', '.join(COMMANDS)}."
        console.say(f"error: there is no command {name:.60}. {cure}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

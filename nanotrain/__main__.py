"""The `nanotrain` command, which lists and runs the others."""

import difflib
import sys

from nanotrain import __version__, cli, console
from nanotrain.settings import Evaluate, Export, Finetune, Generate, Prepare, Pretrain

COMMANDS = {kind.__name__.lower(): kind for kind in (Pretrain, Finetune, Prepare, Generate, Evaluate, Export)}


def main() -> int:
    name, *flags = sys.argv[1:] or ["--help"]
    if name == "help" and flags:
        name, flags = flags[0], ["--help"]
    if name in COMMANDS:
        return cli.main(COMMANDS[name], flags)
    if name == "--version":
        print(f"nanotrain {__version__}")
    elif name in ("-h", "--help", "help"):
        lines = [f"  {name:<10}{str(kind.__doc__).partition('.')[0]}." for name, kind in COMMANDS.items()]
        print("usage: nanotrain COMMAND [flags]\n", *lines, "\n`nanotrain COMMAND --help` lists its flags.", sep="\n")
    else:
        close = difflib.get_close_matches(name, COMMANDS, 1)
        cure = f"Did you mean {close[0]}?" if close else f"They are: {', '.join(COMMANDS)}."
        console.say(f"error: there is no command {name:.60}. {cure}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

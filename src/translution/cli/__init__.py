"""The command line.

A command is a module here with a dataclass `Options` and a function `run(options)`, and optionally its own
`parse(args)`. It imports torch only inside `run`, so that help and mistakes in flags are answered at once.
`train` is also told when the command began.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from translution import __version__
from translution.display import printable

# name: (module, summary)
COMMANDS = {
    "demo": ("demo", "Train small models on moving digits, and draw the result."),
    "train": ("train", "Fit a model to your text, translations, images, sequences or molecules, and to your minutes."),
    "evaluate": ("evaluate", "Score a run on a split of some data."),
    "predict": ("predict", "Label, segment or translate new examples with a run."),
    "generate": ("generate", "Continue or translate a text with a run."),
    "export": ("export", "Write a run as one ONNX file, or as a folder for Hugging Face's tools."),
    "compare": ("compare", "Train several mixers alike on your data, and say which is best."),
    "inspect": ("inspect", "Draw a run's curves, attention maps and tables."),
    "bench": ("bench", "Check the layers, then time them beside attention."),
    "import": ("import_", "Turn a checkpoint of the authors' scripts into a model folder."),
}

_MISTAKES = (ValueError, TypeError, OSError, MemoryError, ImportError, FloatingPointError)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


class UsageError(ValueError):
    """The command line itself is wrong."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. With TRANSLUTION_DEBUG=1, errors keep their traceback."""
    args = list(sys.argv[1:] if argv is None else argv)
    try:
        _dispatch(args, owns_process=argv is None)
        sys.stdout.flush()
    except SystemExit as done:  # a command's --help
        if not isinstance(done.code, int | None):
            raise
        return done.code or 0
    except KeyboardInterrupt as interrupt:
        _complain(str(interrupt) or "interrupted")
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (*_MISTAKES, RuntimeError) as error:
        message = _explain(error)
        if message is None or os.environ.get("TRANSLUTION_DEBUG") == "1":
            raise
        _complain(f"error: {message}")
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _dispatch(args: list[str], *, owns_process: bool) -> None:
    began = time.monotonic()
    if not args or args[0] in ("-h", "--help"):
        print(_help())
    elif args[0] == "--version":
        print(f"translution {__version__}")
    elif args[0] not in COMMANDS:
        raise UsageError(f"unknown command {args[0]!r}; expected one of {', '.join(COMMANDS)}")
    else:
        from translution.cli.parsing import parse

        command = import_module(f"translution.cli.{COMMANDS[args[0]][0]}")
        own = getattr(command, "parse", None)
        _import_plugins()
        options = own(args[1:]) if own else parse(command.Options, args[0], args[1:])
        if owns_process and args[0] in ("train", "compare"):
            _flush_denormals()
        command.run(options, *[began] * (args[0] == "train"))


def _flush_denormals() -> None:
    """Saturated gates and softmaxes give denormals, which can slow an Intel CPU severalfold as training goes on.

    Threads inherit the setting when they start, and it cannot be taken back from them, so the library leaves it alone.
    """
    import numpy as np
    import torch

    np.finfo(np.float32), np.finfo(np.float64)  # NumPy would warn, if it first looked these up afterwards
    torch.set_flush_denormal(True)


def _import_plugins() -> None:
    """Runs the files and modules that TRANSLUTION_PLUGINS names, which may register mixers."""
    for name in filter(None, os.environ.get("TRANSLUTION_PLUGINS", "").split(os.pathsep)):
        if name.endswith(".py"):
            sys.path.append(os.path.dirname(os.path.abspath(name)))
            name = os.path.basename(name).removesuffix(".py")
        import_module(name)


def _help() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: translution COMMAND [OPTIONS]\n\n"
        "Translution: attention with its own Q, K and V matrix for every offset.\n\n"
        f"commands:\n{rows}\n\n"
        "`translution COMMAND --help` lists a command's options, and `translution --version` gives the release."
    )


def _explain(error: Exception) -> str | None:
    """What to tell the user, or None for a fault of the program, which keeps its traceback."""
    if isinstance(error, MemoryError) and not str(error):
        return "out of memory; use less data at once, a smaller --batch-size or a smaller model"
    if isinstance(error, _MISTAKES):
        return str(error) or type(error).__name__
    if any(sign in str(error) for sign in _OUT_OF_MEMORY):
        cause = str(error).partition("\n")[0]
        return f"out of memory; use a smaller --batch-size, or in training --accumulate ({cause})"
    return None


def _complain(message: str) -> None:
    """Prints one line. A file's name may hold line breaks or terminal escapes, which are shown rather than obeyed."""
    line = printable(message.replace("\n", " "))
    print(f"translution: {line}", file=sys.stderr, flush=True)

"""The entry point."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._runtime.thread_count import set_num_threads
from .._tools.calibrate import refit
from . import arguments, bench, info, precompile, profile
from .console import UsageError, announcing_compilation, in_command_line_terms, progress, tolerate_any_encoding


def _calibrate(options: argparse.Namespace) -> None:
    progress("timing both paths of every op, for about a minute")
    path = refit(True, lambda share: progress(f"calibrating: {share:.0%}", transient=True))
    progress("")
    print(f"saved {path}")


def _add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=arguments.thread_count, metavar="N", help="default: as `sparsenn info` shows")


def _parser() -> argparse.ArgumentParser:
    # Abbreviated options would stop working whenever a new option shared their prefix.
    parser = argparse.ArgumentParser(
        prog="sparsenn", description="Dense and sparse neural-network kernels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"sparsenn {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, summary, adders in (
        (
            "bench",
            bench.run,
            "time the sparse path against the dense one, across densities",
            [bench.add_arguments, _add_threads],
        ),
        ("calibrate", _calibrate, "refit the dispatcher's costs to this machine, and save them", [_add_threads]),
        ("compile", precompile.run, "fill the kernel cache ahead of use, on all cores", [precompile.add_arguments]),
        ("info", lambda options: info.run(), "print versions, the CPU and the settings in use", []),
        (
            "profile",
            profile.run,
            "time each step of an ONNX model, with and without skipping zeros",
            [profile.add_arguments, _add_threads],
        ),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run, threads=None)
        for add_arguments in adders:
            add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    tolerate_any_encoding()
    options = _parser().parse_args(argv)
    if options.threads:
        set_num_threads(options.threads)
    try:
        with announcing_compilation():
            options.run(options)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, ValueError, TypeError, MemoryError, OSError, RuntimeError) as error:
        print("sparsenn: error:", in_command_line_terms(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

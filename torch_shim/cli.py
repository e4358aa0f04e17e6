"""The `jax-te` command. It imports what a subcommand needs only when that runs, so that `--help` answers at once."""

import argparse
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch_shim
from torch_shim.errors import CheckpointError

# Exit codes. The first that matches applies; argparse also gives 2.
_FAILURES = ((CheckpointError, 3), (FileNotFoundError, 4), (FileExistsError, 5), (ValueError, 2), (OSError, 1))
_EPILOG = """exit codes: 0 done; 1 input, output or a check failed; 2 wrong usage or recipe; 3 damaged, unsafe or
ambiguous checkpoint; 4 the source does not exist; 5 the destination exists; 130 interrupted"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jax-te",
        description="Move checkpoints between Transformer Engine and JAX, and check an install.",
        epilog=_EPILOG,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="show a checkpoint's layers, recipe, scales and warnings")
    convert = commands.add_parser("convert", help="convert a PyTorch checkpoint to an Orbax folder")
    export = commands.add_parser("export", help="write a checkpoint as one file that Transformer Engine loads")
    check = commands.add_parser("doctor", help="show the versions, the devices, and what is native or emulated here")
    check.add_argument("--json", action="store_true", help="report in JSON")
    for command in (inspect, convert, export):
        command.add_argument("source", help="a checkpoint's file or folder")
        command.add_argument("--te-version", metavar="X.Y", help="the release that wrote it, if that cannot be told")
        command.add_argument("--model-key", metavar="KEY", help="the model's place in a trainer's dictionary")
        command.add_argument("--json", action="store_true", help="describe the checkpoint in JSON")
    for command, destination in ((convert, "the folder to make"), (export, "a .pt or .safetensors file")):
        command.add_argument("destination", help=destination)
        command.add_argument("--skip", metavar="REGEX", help="leave out the keys that match")
        command.add_argument("--overwrite", action="store_true", help="replace the destination")
        command.add_argument("--quiet", action="store_true", help="show no progress bar and no summary")
    convert.add_argument("--recipe", metavar="FILE", help="a TE, Megatron-LM or Accelerate configuration to store")
    export.add_argument("--with-optimizer", action="store_true", help='write {"model": ..., "optimizer": ...}')
    fp8 = export.add_mutually_exclusive_group()
    for flag, keep, meaning in (
        ("--keep-fp8-weights", True, "write every FP8 weight as FP8, even in a form that TE does not read"),
        ("--dequantize", False, "write FP8 weights as float32"),
    ):
        fp8.add_argument(flag, dest="keep_fp8_weights", action="store_const", const=keep, help=meaning)
    return parser


def _run(command: str, as_json: bool, options: dict[str, Any]) -> list[str]:
    from torch_shim.checkpoints import inspection

    if command == "inspect":
        description = inspection.inspect_checkpoint(**options)
        lines = [*inspection.table_lines(description), "", *inspection.summary_lines(description)]
    else:
        quiet = options.pop("quiet")
        if command == "convert":
            options["recipe"] = torch_shim.recipe_from_te(options["recipe"])
        run: Any = torch_shim.convert_checkpoint if command == "convert" else torch_shim.export_checkpoint
        description = run(**options, progress=not quiet)
        lines = [] if quiet else [*inspection.summary_lines(description), f"Wrote {options['destination']}"]
    return [json.dumps(description, indent=1)] if as_json else lines


def _doctor(as_json: bool) -> int:
    from jax_te.diagnostics import doctor

    findings = doctor.examine()
    print(json.dumps(findings, indent=1) if as_json else doctor.describe(findings), flush=True)
    return 1 if any(path["status"] == "failed" for path in findings["paths"].values()) else 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jax-te: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
      argv: The arguments after the command's name. By default, those of this process.

    Returns:
      The exit code.

    Example:
      >>> from torch_shim import cli
      >>> cli.main(["inspect", "absent.pt"])
      4
    """
    options = vars(_parser().parse_args(argv))
    # These end the run as Ctrl-C does, so that partial output is removed. Under nohup, a hang-up stays ignored.
    endings = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    previous = {
        n: signal.signal(n, signal.default_int_handler) for n in endings if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if options["command"] == "doctor":
                return _doctor(options["json"])
            for line in _run(options.pop("command"), options.pop("json"), options):
                print(line, flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError) as error:
        print(f"jax-te: error: {error}", file=sys.stderr)
        return next(code for kind, code in _FAILURES if isinstance(error, kind))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0

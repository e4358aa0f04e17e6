"""The `jax-te` command. It imports what a subcommand needs only when that runs, so that `--help` answers at once."""

import argparse
import dataclasses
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
_OPTIONS_NOT_FOR = {
    "te": {"tokenizer": "--tokenizer", "ignore": "--ignore"},
    "hugging-face": {
        "te_version": "--te-version",
        "model_key": "--model-key",
        "skip": "--skip",
        "with_optimizer": "--with-optimizer",
        "keep_fp8_weights": "--keep-fp8-weights or --dequantize",
    },
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jax-te",
        description="Move checkpoints between Transformer Engine and JAX, and check an install.",
        epilog=_EPILOG,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="show a checkpoint's layers, recipe, scales and warnings")
    convert = commands.add_parser("convert", help="convert a PyTorch checkpoint to an Orbax folder")
    export = commands.add_parser(
        "export", help="write a checkpoint for Transformer Engine, or a model for transformers"
    )
    verify = commands.add_parser("verify", help="show how far FP8 moves a model, and how far it is from transformers")
    check = commands.add_parser("doctor", help="show the versions, the devices, and what is native or emulated here")
    check.add_argument("--json", action="store_true", help="report in JSON")
    for command in (inspect, convert, export):
        command.add_argument("source", help="a checkpoint's file or folder")
        command.add_argument("--te-version", metavar="X.Y", help="the release that wrote it, if that cannot be told")
        command.add_argument("--model-key", metavar="KEY", help="the model's place in a trainer's dictionary")
        command.add_argument("--json", action="store_true", help="describe the checkpoint in JSON")
    for command, destination in ((convert, "the folder to make"), (export, "a .pt or .safetensors file, or a folder")):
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
    export.add_argument(
        "--to", choices=("te", "hugging-face"), default="te", help="one file for TE (the default), or a model's folder"
    )
    export.add_argument("--tokenizer", metavar="FOLDER", help="for hugging-face: copy the tokenizer's files from there")
    verify.add_argument("source", help="a Hugging Face folder or a Megatron run")
    verify.add_argument("--recipe", metavar="FILE", help="a configuration with the recipe to try in place of its own")
    verify.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="the type to compute in")
    verify.add_argument("--json", action="store_true", help="report in JSON")
    for command, whose in ((convert, "--recipe"), (export, "the model"), (verify, "the model or --recipe")):
        command.add_argument(
            "--ignore", metavar="SETTING", action="append", default=[], help=f"go on without this setting of {whose}"
        )
    return parser


def _run(command: str, as_json: bool, options: dict[str, Any]) -> list[str]:
    from torch_shim.checkpoints import inspection

    if command == "verify":
        return _verify(as_json, **options)
    if command == "export" and _target(options) == "hugging-face":
        return _export_model(as_json, **options)
    if command == "inspect":
        description = inspection.inspect_checkpoint(**options)
        lines = [*inspection.table_lines(description), "", *inspection.summary_lines(description)]
    else:
        quiet = options.pop("quiet")
        if command == "convert":
            options["recipe"] = torch_shim.recipe_from_te(options["recipe"], ignore=options.pop("ignore"))
        run = torch_shim.convert_checkpoint if command == "convert" else torch_shim.export_checkpoint
        description = run(**options, progress=not quiet)
        lines = [] if quiet else [*inspection.summary_lines(description), f"Wrote {options['destination']}"]
    return [json.dumps(description, indent=1)] if as_json else lines


def _target(options: dict[str, Any]) -> str:
    """What to export to. That and the options of the other target are taken out."""
    target = options.pop("to")
    for name, flag in _OPTIONS_NOT_FOR[target].items():
        value = options.pop(name)
        if value or (name == "keep_fp8_weights" and value is False):
            raise ValueError(f"{flag} has no meaning with --to {target}.")
    return str(target)


def _export_model(
    as_json: bool, source: str, destination: str, tokenizer: str | None, ignore: list[str], overwrite: bool, quiet: bool
) -> list[str]:
    from torch_shim.models.export import export_model

    written = export_model(source, destination, tokenizer, ignore, overwrite)
    summary = f"Wrote {destination}: {written['model_type']}, {written['parameters']:,} parameters"
    if as_json:
        return [json.dumps(written, indent=1)]
    return [] if quiet else [summary]


def _verify(as_json: bool, source: str, recipe: str | None, dtype: str, ignore: list[str]) -> list[str]:
    from torch_shim.models.verify import verify

    to_try = torch_shim.recipe_from_te(recipe, ignore=ignore) if recipe else ...
    found = verify(source, recipe=to_try, dtype=dtype, ignore=ignore)
    return [json.dumps(dataclasses.asdict(found), indent=1) if as_json else str(found)]


def _doctor(as_json: bool) -> int:
    from jax_te.diagnostics import doctor

    findings = doctor.examine()
    print(json.dumps(findings, indent=1) if as_json else doctor.describe(findings), flush=True)
    return 1 if any(path["status"] == "failed" for path in findings["paths"].values()) else 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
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

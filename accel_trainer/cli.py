"""The `accel-trainer` command. Each command imports what it needs, so that listing runs never waits for torch."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from accel_trainer import __version__
from accel_trainer.errors import AccelTrainerError, RunError

_CURVE_WIDTH = 40
_TRAIN_EXAMPLES = """examples:
  accel-trainer train table.path=assay.csv table.target=Tm model.pretrained=facebook/esm2_t6_8M_UR50D
  accelerate launch -m accel_trainer.cli train table.path=assay.csv model.pretrained=FOLDER model.frozen=false"""


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 1 for an error or a damaged checkpoint, 2 for wrong usage, and 130 after Ctrl-C."""
    arguments = _parser().parse_args(argv)
    try:
        status = arguments.command(arguments) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AccelTrainerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="accel-trainer",
        description="Find, compare, verify and share training runs, and use protein models.",
        epilog="RUN is a run's number, name or folder, or latest.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[..., int | None], *, run: bool = True, data: bool = True) -> Any:
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        options.set_defaults(command=command)
        if run:
            options.add_argument("run", metavar="RUN", help="a run's number, name or folder, or latest")
        if command is not _login:
            options.add_argument("--root", help="where the numbered runs are (default: $OUTPUT_DIR, else ./logs)")
        if data:
            options.add_argument("--json", action="store_true", help="print JSON")
        return options

    add("runs", _runs, run=False)
    add("show", _show)
    add("compare", _compare).add_argument("others", metavar="RUN", nargs="+")
    add("verify", _verify)
    export = add("export", _export, data=False)
    export.add_argument("folder", metavar="FOLDER")
    export.add_argument("--checkpoint", default="best", help="best (the default), latest or a step")
    export.add_argument("--dtype", help="cast the weights to bf16, fp16 or fp32")
    export.add_argument("--model", metavar="NAME", help="of a run with several models, the one to export")
    add("login", _login, run=False, data=False).add_argument("--token", help="store this token without asking")
    push = add("push", _push, data=False)
    push.add_argument("repo", metavar="REPO", help="as in user/model")
    push.add_argument("--push", choices=["best", "last", "checkpoints"], default="best", help="what (default: best)")
    push.add_argument("--public", action="store_true", help="allow a public repo")
    _add_protein_commands(commands)
    return parser


def _add_protein_commands(commands: Any) -> None:
    def add(name: str, command: Callable[..., None], model: str, source: str, sources: str, output: str) -> Any:
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        options.set_defaults(command=command)
        options.add_argument("model", metavar="MODEL", help=f"a folder or Hub repo with {model}")
        options.add_argument(source, metavar=source.upper(), help=sources)
        options.add_argument("--out", metavar="FILE", help=f"default: the input's name with {output}, in this folder")
        options.add_argument("--column", help="the table's column of sequences or mutants (default: found by its name)")
        options.add_argument("--skip-invalid", action="store_true", help="skip and count bad rows instead of stopping")
        options.add_argument("--batch-tokens", type=int, metavar="N", help="default: 2048 on a CPU, else 16384")
        return options

    language_model, wild_type = "E1, or a masked protein model such as ESM-2", "a sequence, or a FASTA file with it"
    score = add("score", _score, language_model, "table", "a CSV or TSV file with a mutant column", "_scores.csv")
    score.add_argument("--wild-type", help=f"{wild_type} (default: from the table, else from --homologs)")
    score.add_argument("--offset", type=int, default=1, help="the number of the wild type's first residue (default: 1)")
    score.add_argument("--method", default="masked", help="masked (the default), or wild_type for one forward pass")
    score.add_argument("--measured", metavar="COLUMN", help="measurements to correlate with (default: found by name)")
    score.add_argument("--homologs", metavar="FILE", help="for E1: an alignment or a FASTA file")
    score.add_argument("--contexts", type=int, default=3, help="draws of homologs to average over (default: 3)")
    score.add_argument("--max-row-tokens", type=int, default=4096, help="tokens of homologs and query (default: 4096)")
    score.add_argument("--seed", type=int, default=0, help="decides the draws of homologs (default: 0)")

    embed = add("embed", _embed, language_model, "sequences", "a FASTA file or a table", "_embeddings.safetensors")
    embed.add_argument("--per-residue", action="store_true", help="a vector for each residue, not for each protein")

    train = commands.add_parser(
        "train",
        help=_train.__doc__,
        description=_train.__doc__,
        epilog=_TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.set_defaults(command=_train)
    train.add_argument("settings", metavar="KEY=VALUE", nargs="*", help="settings, or config=FILE.yaml")
    train.add_argument("--list-settings", action="store_true", help="print every setting with its default")

    export = "the export of `accel-trainer train`"
    predict = add("predict", _predict, export, "table", "a table or a FASTA file", "_predictions.csv")
    predict.add_argument("--wild-type", help=f"for a table of mutations: {wild_type} (default: as in training)")
    predict.add_argument("--offset", type=int, help="the number of its first residue (default: as in training)")


def _runs(arguments: argparse.Namespace) -> None:
    """list the runs, with their state, step and best metric"""
    from accel_trainer.runs.catalog import runs_root
    from accel_trainer.runs.summary import all_runs, summarize

    root = runs_root(arguments.root)
    if arguments.root and not root.is_dir():
        raise RunError(f"--root {root} is not a folder")
    runs = [summarize(run) for run in all_runs(root)]
    columns = ["number", "name", "state", "step", "best_metric", "best_step"]
    if arguments.json:
        _print_json(runs)
    elif runs:
        _print_table(columns, [[run[column] for column in columns] for run in runs])
    else:
        print(f"{root} holds no runs; --root names another folder")


def _show(arguments: argparse.Namespace) -> None:
    """print a run's settings, curves and checkpoints"""
    from rich.filesize import decimal

    from accel_trainer.runs.details import describe_run
    from accel_trainer.tracking.curves import sparkline

    run = describe_run(_find(arguments.run, arguments.root))
    if arguments.json:
        _print_json(run)
        return
    facts = ["path", "experiment_id", "state", "step", "best_metric", "best_step"]
    _print_table(["run", run["name"]], [[fact, run[fact]] for fact in facts])
    settings = [[key, _setting(value)] for key, value in run["settings"].items()]
    series = {name: curve["values"] for name, curve in run["curves"].items()}
    curves = [[name, values[0], sparkline(values, _CURVE_WIDTH), values[-1]] for name, values in series.items()]
    saved = [[Path(each["path"]).name, decimal(each["bytes"]), "best" * each["best"]] for each in run["checkpoints"]]
    for header, rows in [
        (["setting", "value"], settings),
        (["metric", "first", "curve", "last"], curves),
        (["checkpoint", "size", ""], saved),
    ]:
        if rows:
            print()
            _print_table(header, rows)


def _compare(arguments: argparse.Namespace) -> None:
    """print the settings that differ between runs, beside their results"""
    from accel_trainer.runs.details import compare_runs

    comparison = compare_runs([_find(run, arguments.root) for run in (arguments.run, *arguments.others)])
    if arguments.json:
        _print_json(comparison)
        return
    settings = [[key, *map(_setting, values)] for key, values in comparison["settings"].items()]
    results = [[key, *values] for key, values in comparison["results"].items()]
    header = ["", *(Path(run).name for run in comparison["runs"])]
    _print_table(header, [*(settings or [["(same settings)"]]), [], *results])


def _verify(arguments: argparse.Namespace) -> int:
    """check every checkpoint of a run against its checksums"""
    from accel_trainer.checkpoint.store import is_checkpoint, list_checkpoints, verify
    from accel_trainer.runs.catalog import damaged_checkpoints

    run = _find(arguments.run, arguments.root, or_checkpoint=True)
    checked = {path: verify(path) for path in ([run] if is_checkpoint(run) else list_checkpoints(run / "checkpoints"))}
    problems = {path: found for path, found in checked.items() if path.exists()}  # a live run rotates them
    problems |= {path: ["set aside as damaged; delete it once it is not needed"] for path in damaged_checkpoints(run)}
    if not problems:
        raise RunError(f"{run} has no checkpoint to verify")
    if arguments.json:
        _print_json([{"path": str(path), "ok": not found, "problems": found} for path, found in problems.items()])
    else:
        _print_table(["checkpoint", "result"], [[p.name, "; ".join(found) or "ok"] for p, found in problems.items()])
    return int(any(problems.values()))


def _export(arguments: argparse.Namespace) -> None:
    """write a checkpoint's weights to a folder of their own"""
    from accel_trainer.checkpoint.store import select

    which = int(arguments.checkpoint) if arguments.checkpoint.isdecimal() else arguments.checkpoint
    checkpoint = select(_find(arguments.run, arguments.root, or_checkpoint=True), which)

    from accel_trainer.checkpoint.export import export_checkpoint
    from accel_trainer.precision import resolve_dtype

    dtype = resolve_dtype(arguments.dtype) if arguments.dtype else None
    folder = export_checkpoint(checkpoint, arguments.folder, dtype=dtype, member=arguments.model)
    print(f"Exported {checkpoint.name} to {folder}")


def _login(arguments: argparse.Namespace) -> None:
    """log in to the Hugging Face Hub"""
    from accel_trainer.hub.auth import login

    print(f"Logged in as {login(arguments.token)}")


def _push(arguments: argparse.Namespace) -> None:
    """upload a run's model to the Hugging Face Hub"""
    run = _find(arguments.run, arguments.root)

    from accel_trainer.hub.publisher import push_run

    print(push_run(run, arguments.repo, private=not arguments.public, push=arguments.push))


def _score(arguments: argparse.Namespace) -> None:
    """score a table of mutants with a protein language model"""
    from accel_trainer.protein.commands import score_table

    score_table(arguments)


def _embed(arguments: argparse.Namespace) -> None:
    """write the embeddings of a file's proteins as safetensors"""
    from accel_trainer.protein.commands import embed_file

    embed_file(arguments)


def _train(arguments: argparse.Namespace) -> None:
    """train and test a model that predicts a table's column from its proteins"""
    from accel_trainer.config.usage import usage
    from accel_trainer.protein.supervised import job, settings

    if arguments.list_settings:
        print(usage(settings.SupervisedConfig, "accel-trainer train"))
    else:
        job.train(arguments.settings)


def _predict(arguments: argparse.Namespace) -> None:
    """add a trained model's predictions to a table"""
    from accel_trainer.protein.supervised.job import predict_table

    predict_table(arguments)


def _find(reference: str, root: str | None, or_checkpoint: bool = False) -> Path:
    from accel_trainer.checkpoint.store import is_checkpoint
    from accel_trainer.runs.catalog import find_run, is_run, runs_root

    path = find_run(reference, runs_root(root))
    if not (is_run(path) or (or_checkpoint and is_checkpoint(path))):
        raise RunError(f"{path} is not a run's folder; `accel-trainer runs` lists them")
    return path


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _print_table(header: list[str], rows: list[list[Any]]) -> None:
    from accel_trainer.tracking.formatting import printable

    def cell(value: Any) -> str:
        return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else printable(str(value))

    lines = [[cell(value) for value in row] + [""] * (len(header) - len(row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        text = "  ".join(map(str.ljust, line, widths)).rstrip()
        print(text.encode(encoding, "replace").decode(encoding))


def _print_json(data: Any) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: finite(item) for name, item in value.items()}
        if isinstance(value, list):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(data), indent=2))


if __name__ == "__main__":
    sys.exit(main())

"""The `edgecount` command: its entry points, the flags and YAML keys of each subcommand, and its progress and log."""

import atexit
import gc
import inspect
import io
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import datetime
from difflib import get_close_matches
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from edgecount import __version__, utils
from edgecount.cli.commands import COMMANDS, Command
from edgecount.options import REQUIRED, ModelOrFunction, OptionSpec, PerStratum
from edgecount.utils import GpuError, InputError, Progress

if TYPE_CHECKING:
    import rich.progress

_EXTRA_BY_LIBRARY = {"torch": "train", "timm": "train", "psutil": "train", "distributed": "cluster"}
_PROGRESS_LINE_INTERVAL_S = 10
_CONFIG_HELP = "A file of options; flags override it."
_LIST_KEYS = ("telemetry", "start", "data", "background", "species")  # these may be lists in a YAML file
# The types that the command line leaves as text, for the library to parse.
_TEXT_TYPES: dict[Any, Any] = {
    str | Path: str,
    str | Path | None: str,
    ModelOrFunction: str,
    ModelOrFunction | None: str,
    datetime | None: str,
    list[datetime]: list[str],
    PerStratum: list[str],
}


def main(arguments: list[str] | None = None) -> None:
    """Run the command in this process, and raise SystemExit with its status. `arguments` default to `sys.argv`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a species name that cannot be encoded must not suppress the result
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _create_app(arguments or sys.argv[1:])(arguments, prog_name="edgecount")
    except (InputError, GpuError, sqlite3.OperationalError) as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        if not (extra := _EXTRA_BY_LIBRARY.get(library)):
            raise
        _exit_with_error(f"this needs {library}; in edgecount's source directory, run: pip install '.[{extra}]'")


def start() -> None:
    """Run the command as its own process. Process-wide settings that a library must not change save about 0.2 s."""
    gc.set_threshold(2000, 10, 100)  # imports create many long-lived objects, which each full collection would scan
    atexit.register(_skip_final_collection)  # and so would the collection at exit
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # OpenVINO's model converter
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    main()


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # PyTorch imports it, and it prints every uncollected object as a leak
        gc.freeze()


def _exit_with_error(message: str) -> None:
    print(f"edgecount: {message}", file=sys.stderr)
    sys.exit(2)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


def _create_app(arguments: Sequence[str]) -> typer.Typer:
    """Only a command that `arguments` name gets its flags, because building those of all would slow every start-up."""
    app = typer.Typer(
        help="Count animals in aerial imagery.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    version_option = typer.Option(False, "--version", callback=_print_version, help="Print the version.")
    app.callback()(lambda version=version_option: None)
    for command in COMMANDS:
        name = command.options_class.command
        app.command(name, help=command.function.__doc__)(_create_callback(command, has_flags=name in arguments))
    return app


def _create_callback(command: Command, has_flags: bool) -> Callable[..., None]:
    def run_command(json: bool, verbose: bool, config: Path | None, **values: Any) -> None:
        options = {spec.name: values.pop(spec.name) for spec in command.flag_specs}
        options = {name: value for name, value in options.items() if value not in (None, [])}
        progress = _ConsoleProgress(command.progress_label)
        with closing(progress), _log_to_stderr() if verbose else nullcontext():
            if command.progress_label:
                values["progress"] = progress
            output = command.function(options, **values)
        if output:
            print(dumps(output.values, indent=2, default=str) if json else "\n".join(output.lines))
            raise typer.Exit(output.exit_status)

    run_command.__signature__ = inspect.Signature(_build_parameters(command) if has_flags else [])  # type: ignore[attr-defined]
    run_command.__annotations__ = {}
    return run_command


def _build_parameters(command: Command) -> list[inspect.Parameter]:
    config = typer.Option(None, metavar="YAML", is_eager=True, callback=_apply_config, help=_CONFIG_HELP)
    return [
        *map(_convert_spec, command.flag_specs),
        *(item for item in inspect.signature(command.function).parameters.values() if item.kind is item.KEYWORD_ONLY),
        _build_parameter("json", bool, typer.Option(False, "--json", help="Print the result as JSON.")),
        _build_parameter("verbose", bool, typer.Option(False, "--verbose", help="Log details to standard error.")),
        _build_parameter("config", Path, config),
    ]


def _convert_spec(spec: OptionSpec) -> inspect.Parameter:
    help_text = spec.help
    if spec.default is True:
        help_text += " On by default."
    elif spec.default is not False and spec.default not in (REQUIRED, None, (), ""):
        help_text += f" Default: {spec.default}"
    create_info: Any = typer.Argument if spec.is_argument else typer.Option
    flags = [f"--{spec.name.replace('_', '-')}"] if spec.name.startswith("no_") else []  # no --no-no-... flag
    default = ... if spec.default is REQUIRED else None
    info = create_info(default, *flags, metavar=spec.metavar, help=help_text, envvar=spec.envvar, show_default=False)
    return _build_parameter(spec.name, _TEXT_TYPES.get(spec.annotation, spec.annotation), info)


def _build_parameter(name: str, annotation: Any, info: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=annotation)


def _apply_config(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the defaults, so that flags override them. It may hold the keys of several commands."""
    if path is None:
        return
    parameters = (parameter for command in COMMANDS for parameter in _build_parameters(command))
    keys = {item.name for item in parameters if not isinstance(item.default, typer.models.ArgumentInfo)} - {"config"}
    context.default_map = {}
    for written_key, value in utils.read_yaml(path).items():
        if (key := written_key.strip().lower().replace("-", "_")) not in keys:
            hint = "".join(f"; did you mean {match}?" for match in get_close_matches(key, keys, n=1))
            raise InputError(f"{path}: unknown setting {written_key}{hint}")
        values = value if isinstance(value, list) and key in _LIST_KEYS else [value]
        is_list_by_key = {parameter.name: parameter.multiple for parameter in context.command.params}
        if any(isinstance(item, dict | list) for item in values) or (values[1:] and not is_list_by_key.get(key, True)):
            raise InputError(f"{path}: {written_key} takes a single value")
        if value not in (None, []):
            context.default_map[key] = list(map(str, values)) if is_list_by_key.get(key) else str(values[0])


class _ConsoleProgress(Progress):
    """A progress bar on a terminal, and a periodic line otherwise."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: rich.progress.Progress | None = None
        self._last_line_s = time.monotonic()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, done: float, total: float | None, status: str) -> None:
        if sys.stderr.isatty():
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, status=status)
        elif time.monotonic() - self._last_line_s > _PROGRESS_LINE_INTERVAL_S:
            self._last_line_s = time.monotonic()
            self.note(f"{self._label}: {f'{done / total:.0%}' if total else f'{done:,.0f}'}, {status}")

    def note(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)  # a live bar redraws itself below the printed text

    def _start_bar(self) -> "rich.progress.Progress":
        from rich.console import Console
        from rich.progress import Progress, TextColumn

        columns = *Progress.get_default_columns(), TextColumn("{task.fields[status]}", markup=False)
        bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4)
        bar.add_task(self._label, total=None, status="")
        bar.start()
        return bar


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the log of edgecount's packages at all levels. The loggers of other libraries are not changed."""
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("edgecount", "edgecount_training", "edgecount_export")):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
        yield

"""The entry point: arguments in, an exit code out."""

import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib.resources import files
from typing import TextIO

from opdiff import __version__
from opdiff.cli.completion import complete
from opdiff.cli.compose import compose_points
from opdiff.cli.convert import to_settings
from opdiff.cli.flags import read_flags
from opdiff.cli.show import show
from opdiff.engine.cluster.forking.launch import fork_server
from opdiff.engine.index.data import Index
from opdiff.engine.index.listing import show_catalogue
from opdiff.engine.index.resolve import refuse_typos
from opdiff.engine.index.stored import stored_index
from opdiff.errors import ExitCode, Refusal, Unfinished, first_line
from opdiff.loading import import_first_from, uncollected
from opdiff.settings import Mode, Settings
from opdiff.terminal import Terminal


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Copies, because the real ones lead to the log file while Ray runs.
    with _copy(sys.stdout) as out, _copy(sys.stderr) as err:
        terminal = Terminal(out, err)
        try:
            return _run(arguments, terminal, out)
        except (Refusal, Unfinished) as error:
            problem = error
        except KeyboardInterrupt:
            problem = Unfinished("interrupted")
        except MemoryError as error:
            problem = Unfinished(f"memory ran out ({error})")
        except OSError as error:
            problem = Unfinished(
                f"{error.strerror or error}" + (f" ({error.filename})" if error.filename else "")
            )
        except Exception as error:
            # Python's own exit code for this, 1, would read as "finished with findings".
            traceback.print_exc(file=err)
            problem = Unfinished(f"a fault in opdiff, {first_line(error)}")
        terminal.problem(problem.line)
        return problem.exit_code


def _copy(stream: TextIO) -> TextIO:
    return open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="backslashreplace")


def _import_jax() -> None:
    """JAX reads its variables now, and does not always say which one it dislikes."""
    try:
        importlib.import_module("jax")
    except (ValueError, TypeError) as error:
        given = " ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith("JAX_"))
        raise Refusal(
            f"JAX cannot be imported with {given or 'no variables'}: {first_line(error)}"
        ) from error


def _run(arguments: Sequence[str], terminal: Terminal, out: TextIO) -> ExitCode:
    if {"-h", "--help"} & set(arguments):
        out.write(files(__package__).joinpath("help.txt").read_text("utf-8"))
        return ExitCode.FINISHED
    if "--version" in arguments:
        terminal.say(f"opdiff {__version__}")
        return ExitCode.FINISHED
    flags = read_flags(arguments)
    if flags.shell_completion:
        complete(flags, out)
        return ExitCode.FINISHED
    points = compose_points(arguments)
    every = [to_settings(point, arguments) for point in points]
    if flags.runs_nothing:
        out.write(show(points, flags))
        return ExitCode.FINISHED
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sweeps = [settings for settings in every if settings.mode is not Mode.LIST]
    for settings in every:
        index = stored_index(settings)
        if settings.mode is Mode.LIST:
            show_catalogue(index or _new_index(settings), settings, terminal)
        elif index:
            refuse_typos(settings, [settings.selection], index.names)
    if not sweeps:
        return ExitCode.FINISHED
    with fork_server(sweeps) as server:
        _import_engine(sweeps)
        from opdiff.engine.sweep.command import run_command

        return run_command(sweeps, terminal, server)


def _new_index(settings: Settings) -> Index:
    _import_engine([settings])
    from opdiff.engine.kinds.indexing import index_for

    return index_for(settings)


def _import_engine(points: Sequence[Settings]) -> None:
    """Late, so that help and most refusals do not wait for JAX to load."""
    with uncollected():
        _import_jax()
        importlib.import_module("opdiff.engine.sweep.command")
    if any(settings.plugins for settings in points):
        import_first_from(os.getcwd())  # As `python -m opdiff` does.

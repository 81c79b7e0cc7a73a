"""The `tkc` command. Each command imports what it needs, so that none waits for another's libraries."""

from __future__ import annotations

import functools
import gc
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tkc.diagnostics import SpecError, did_you_mean
from tkc.runtime.debug import UnknownPassError
from tkc.stack import with_deep_stack
from tkc.version import __version__

if TYPE_CHECKING:
    from tkc.syntax import Spec


class Failure(click.ClickException):
    """Ends a command with exit status 1."""

    def __init__(self, path: str | Path, message: str, advice: str) -> None:
        super().__init__(f"{click.format_filename(path)}: error: {message}\nhelp: {advice}")

    def show(self, file: Any = None) -> None:
        click.echo(self.message, err=True)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tkc", message="%(prog)s %(version)s")
def main() -> None:
    """Compile kernels in index notation to a Python module, with their derivatives, for CPU and GPU."""


def _command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """A subcommand that has room to recurse, and that never ends in a traceback."""

    def register(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(**options: Any) -> None:
            try:
                with_deep_stack(function, **options)
            except SpecError as error:
                click.echo(error, err=True)
                sys.exit(1)
            except (click.ClickException, BrokenPipeError):
                raise
            except UnknownPassError as error:
                raise click.UsageError(str(error)) from None
            except MemoryError:
                raise Failure("tkc", "out of memory", "use smaller sizes, or split the spec") from None
            except ImportError as error:
                raise Failure("tkc", str(error), "`tkc doctor` tells what is missing") from None
            except OSError as error:
                raise Failure("tkc", str(error), "check the disk and its permissions") from None
            except Exception as error:
                if sys.flags.dev_mode:
                    raise
                advice = "this is a fault in tkc: please report it with the spec; PYTHONDEVMODE=1 shows the traceback"
                raise Failure("tkc", f"internal error: {type(error).__name__}: {error}", advice) from None

        return main.command(name)(run)

    return register


def _read(path: str, include: Sequence[str], may_be_library: bool = False) -> Spec:
    """The checked spec, once its warnings are shown."""
    from tkc.syntax import limits, read_spec

    try:
        with click.open_file(path, "rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise Failure(path, f"cannot read the spec: {error.strerror}", "give the path of a .tk file") from None
    spec = read_spec(data, _name(path), include, may_be_library)
    for warning in spec.warnings:
        click.echo(warning, err=True)
    return spec


def _with_tuning(checked: Spec, path: str) -> Spec:
    """With the entries of the .tune file beside it."""
    from tkc.tune_file import TuneFileError, read_entries, tune_path

    try:
        return checked if path == "-" else replace(checked, tuned=tuple(read_entries(tune_path(path))))
    except TuneFileError as error:
        raise Failure(error.args[0], error.args[1], "mend or delete it; `tkc tune` writes a new one") from None


def _name(path: str) -> str:
    return "<stdin>" if path == "-" else click.format_filename(path)


def _kernel_named(checked: Spec, name: str | None) -> str | None:
    name = name and unicodedata.normalize("NFKC", name)
    if name is not None and name not in (names := [one.name for one in checked.kernels]):
        advice = did_you_mean(name, names, "it has " + ", ".join(names))
        raise click.UsageError(f"the spec has no kernel `{name}`; {advice}")
    return name


def _print(text: str) -> None:
    """As UTF-8 in any locale, since it may be redirected to a source file."""
    click.echo(text.encode("utf-8", "backslashreplace"), nl=not text.endswith("\n"))


def _parse_sizes(context: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for value in values:
        name, _, number = unicodedata.normalize("NFKC", value).partition("=")
        try:
            sizes[name.strip()] = int(number)
        except ValueError:
            raise click.BadParameter(f"{value!r} is not like N=4096") from None
    return sizes


@contextmanager
def _running(path: str) -> Iterator[None]:
    """Translates what a command that runs kernels may raise."""
    try:
        yield
    except SpecError:
        raise
    except (ValueError, IndexError) as error:
        raise click.UsageError(str(error)) from None
    except RuntimeError as error:
        raise Failure(path, str(error), "`tkc doctor` tells what is missing") from None


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Compiling makes many objects and few cycles, so the usual collections only cost time."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


_spec = click.argument("spec", metavar="SPEC.tk")
_specs = click.argument("specs", metavar="SPEC.tk...", nargs=-1, required=True)
_include = click.option(
    "-I", "include", multiple=True, metavar="DIR", help="A folder with specs to import; repeatable."
)
_sizes = click.option(
    "--size",
    "sizes",
    multiple=True,
    metavar="N=7",
    callback=_parse_sizes,
    help="A size or an int argument; repeatable.",
)
_kernel = click.option("--kernel", metavar="NAME", help="Only this kernel.")
_dtype = click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32", "float64"]),
    help="Of real arrays.  [default: float32]",
)
_device = click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
_data = click.option("--data", metavar="FILE.npz", help="Your own arguments, as x or KERNEL.x. The rest is random.")


@_command("compile")
@_specs
@_include
@click.option("-o", "--output", metavar="OPS.py", help="Where to write; - prints it.  [default: SPEC.py]")
@click.option("--target", type=click.Choice(["all", "cpu", "cuda"]), default="all", show_default=True)
@click.option("--order", type=click.IntRange(0, 2), default=1, show_default=True, help="The highest derivative.")
@click.option(
    "--emit",
    type=click.Choice(["default", "numba"]),
    default="default",
    help="numba: a short module of plain Numba kernels to read or edit, slower and with no runtime.",
)
@click.option("--runtime", metavar="DIR", help="Write the runtime as a package beside the module, which imports it.")
@click.option("--depfile", metavar="FILE", help="Write a Makefile rule for each module, which lists its imports.")
@click.option("--force", is_flag=True, help="Overwrite a file that tkc did not generate.")
def compile_(
    specs: Sequence[str],
    include: Sequence[str],
    output: str | None,
    target: str,
    order: int,
    emit: str,
    runtime: str | None,
    depfile: str | None,
    force: bool,
) -> None:
    """Write one standalone module for each spec, with the kernels and their derivatives."""
    from tkc.commands.output import DEPFILE_MARK, make_rules, write_generated
    from tkc.tune_file import tune_path

    is_printed = output == "-" or (output is None and "-" in specs)
    if specs[1:] and (output is not None or is_printed):
        raise click.UsageError("each of several specs is a file, and gets a module beside it, so drop -o and -")
    if depfile is not None and is_printed:
        raise click.UsageError("--depfile writes a rule for the module, so name the module with -o")
    if emit == "numba" and order > 1:
        raise click.UsageError("--emit numba has first derivatives only, so --order must be 0 or 1")
    if runtime is not None and emit == "numba":
        raise click.UsageError("a module of --emit numba has no runtime, so drop --runtime")
    if runtime is not None and is_printed:
        raise click.UsageError("--runtime writes a package beside the module, so name the module with -o")
    sources: dict[Path, list[Path]] = {}

    def compile_one(spec: str) -> None:
        checked = _with_tuning(_read(spec, include), spec) if emit == "default" else _read(spec, include)
        path = None if is_printed else Path(spec).with_suffix(".py") if output is None else Path(output)
        inputs = [Path(spec)] * (spec != "-") + list(checked.imports)
        inputs += [tune_path(spec)] if checked.tuned else []
        _write_module(
            checked, path, inputs, runtime, force, filename=_name(spec), target=target, order=order, emit=emit
        )
        sources.update({path: inputs} if path else {})

    _for_each(specs, compile_one)
    if depfile is not None:
        with _writing(path := Path(depfile), "depfile", "--depfile"):
            _refuse_overwriting(path, [one for pair in sources.items() for one in (pair[0], *pair[1])], "--depfile")
            write_generated(path, make_rules(sources), DEPFILE_MARK, force)


def _for_each(specs: Sequence[str], action: Callable[[str], object]) -> None:
    """One that fails does not stop the others, but ends the command."""
    failed = False
    for path in specs:
        try:
            action(path)
        except (SpecError, Failure) as error:
            click.echo(error, err=True)
            failed = True
    if failed:
        sys.exit(1)


def _refuse_overwriting(path: Path, others: Sequence[Path], option: str) -> None:
    if path.exists() and any(map(path.samefile, others)):
        what = "the spec" if option == "-o" else "a spec or a module"
        raise Failure(path, f"the output would overwrite {what}", f"name another file with {option}")


def _write_module(
    checked: Spec, path: Path | None, inputs: Sequence[Path], runtime: str | None, force: bool, **options: Any
) -> None:
    """Or prints it, without a path."""
    from tkc.commands.output import refuse_foreign, write_generated
    from tkc.commands.runtime_package import locate_package, write_package

    package = None
    if runtime is not None and path:
        try:
            folder, package = locate_package(runtime, path)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--runtime") from None
    with _rare_collections():
        from tkc.compiler import GENERATED_MARK, compile_spec

        text = compile_spec(checked, package=package, **options)
    if path is None:
        return _print(text)
    with _writing(path, "module", "-o"):
        _refuse_overwriting(path, inputs, "-o")
        if runtime is not None:  # first, so that `make` never finds the module without it
            path.parent.stat()  # writing the runtime would make a missing folder
            refuse_foreign(path, GENERATED_MARK, force)
            with _writing(folder, "runtime", "--runtime"):
                write_package(folder, force)
        write_generated(path, text, GENERATED_MARK, force)


@contextmanager
def _writing(path: Path, what: str, option: str) -> Iterator[None]:
    from tkc.commands.output import ForeignFileError

    try:
        yield
    except ForeignFileError as error:
        advice = f"name another with {option}, or overwrite it with --force"
        kind = "folder" if error.args[0].is_dir() else "file"
        raise Failure(error.args[0], f"tkc did not generate this {kind}", advice) from None
    except OSError as error:
        kind = "folder" if what == "runtime" else "file"
        advice = f"the output must be a {kind} in a writable folder that exists and has room"
        raise Failure(path, f"cannot write the {what}: {error.strerror}", advice) from None


@_command("check")
@_specs
@_include
def check(specs: Sequence[str], include: Sequence[str]) -> None:
    """Report every error and warning, and write nothing."""
    _for_each(specs, lambda path: _read(path, include, may_be_library=True))


@_command("explain")
@click.argument("spec", metavar="SPEC.tk", required=False)
@_include
@_kernel
@_sizes
@_dtype
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="No GPU is needed.  [default: both; cpu for --show]")
@click.option("--show", type=click.Choice(["graph", "loops", "llvm", "ptx"]), help="Print this stage of the code.")
@click.option("--passes", is_flag=True, help="List the passes, which needs no spec; with one, also those that fired.")
def explain(
    spec: str | None,
    include: Sequence[str],
    kernel: str | None,
    sizes: dict[str, int],
    dtype: str | None,
    device: str | None,
    show: str | None,
    passes: bool,
) -> None:
    """Show shapes, ranges, the adjoint, and each loop nest's schedule."""
    if show and passes:
        raise click.UsageError("--show and --passes print different things, so give only one")
    if show == "ptx" and device == "cpu":
        raise click.UsageError("PTX is code for a GPU, so drop --device cpu, or use --show llvm")
    if spec is None and (not passes or kernel or sizes or dtype or device):
        raise click.UsageError("Missing argument 'SPEC.tk'. Only --passes, with no other option, needs none.")
    from tkc.commands import explain

    if spec is None:
        return _print(explain.list_passes())
    checked = _with_tuning(_read(spec, include), spec)
    kernel = _kernel_named(checked, kernel)
    chosen, devices = (checked, kernel, sizes, dtype or "float32"), (device,) if device else explain.DEVICES
    with _running(spec):
        if show:
            _print(explain.show_stage(*chosen, "cuda" if show == "ptx" else devices[0], show))
        elif passes:
            _print(f"{explain.list_passes()}\n\n{explain.fired_passes(*chosen, devices)}")
        else:
            _print(explain.explain(*chosen, devices))


@_command("adjoint")
@_spec
@_include
def adjoint(spec: str, include: Sequence[str]) -> None:
    """Print the adjoints, as a spec that compiles."""
    from tkc import pipeline
    from tkc.ir.printer import format_kernel

    parts = []
    for kernel in _read(spec, include).kernels:
        found = pipeline.adjoint(kernel)
        parts.append(format_kernel(found, kernel) if found else f"# {kernel.name} has nothing to differentiate.\n")
    _print("\n".join(parts))


@_command("verify")
@_spec
@_include
@_sizes
@_data
@_device
def verify(spec: str, include: Sequence[str], sizes: dict[str, int], data: str | None, device: str) -> None:
    """Check values against an interpreter, and gradients against finite differences."""
    checked = _with_tuning(_read(spec, include), spec)
    from tkc.commands.verify import verify_spec

    with _running(spec):
        if not verify_spec(checked, _name(spec), sizes, device, data):
            sys.exit(1)


@_command("bench")
@_spec
@_include
@_sizes
@_data
@_device
def bench(spec: str, include: Sequence[str], sizes: dict[str, int], data: str | None, device: str) -> None:
    """Time each kernel's value and gradient."""
    checked = _with_tuning(_read(spec, include), spec)
    from tkc.commands.verify import bench_spec

    with _running(spec):
        bench_spec(checked, _name(spec), sizes, device, data)


@_command("tune")
@_spec
@_include
@_kernel
@_sizes
@_data
@_dtype
@_device
def tune(
    spec: str,
    include: Sequence[str],
    kernel: str | None,
    sizes: dict[str, int],
    data: str | None,
    dtype: str | None,
    device: str,
) -> None:
    """Time other schedules for these sizes, and write the fastest to SPEC.tune, which `tkc compile` embeds."""
    if spec == "-" or Path(spec).suffix == ".tune":
        raise click.UsageError("the choices are written beside the spec, so give the path of a .tk file")
    checked = _with_tuning(_read(spec, include), spec)
    from tkc.commands.tune import save_entry, tune_spec
    from tkc.tune_file import tune_path

    with _running(spec):
        for entry in tune_spec(
            checked, _name(spec), _kernel_named(checked, kernel), sizes, dtype or "float32", device, data
        ):
            try:
                save_entry(tune_path(spec), entry)
            except OSError as error:
                advice = "the spec must be in a writable folder that has room"
                raise Failure(tune_path(spec), f"cannot write the tuned choices: {error.strerror}", advice) from None


@_command("doctor")
def doctor() -> None:
    """Say what is installed, what is missing, and the command that adds it."""
    from tkc.commands.doctor import diagnose

    report, is_usable = diagnose()
    _print(report)
    if not is_usable:
        sys.exit(1)

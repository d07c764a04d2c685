"""`atoll compile` and `atoll keygen`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from atoll.cli.options import ModelOptions, ModelPath, Preference, grouped
from atoll.cli.terminal import about, say, size
from atoll.errors import InputError


@grouped
def compile_model(
    path: ModelPath,
    *,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FILE", help="Default: the model's name with .atoll, in this folder."
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Instructions such as avx2, or a board such as pi5. Repeatable. Default: this one.",
        ),
    ] = None,
    sign: Annotated[Path | None, Option(metavar="KEY", help="A private key from `atoll keygen`.")] = None,
    device: Annotated[
        list[str] | None, Option(metavar="NAME", help="Use only this device. Repeatable.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, metavar="N", help="The most that the code will use.")
    ] = None,
    preference: Annotated[Preference, Option(help="What the plan favours.")] = Preference.latency,
    fallback: Annotated[
        Path | None, Option(metavar="MODEL", help="The CPU twin of an Edge TPU model, to keep with it.")
    ] = None,
    choice: ModelOptions,
) -> None:
    """Compile a model into an .atoll package, for this machine or others."""
    from atoll.cli.inputs.files import protect, replacing
    from atoll.compiler.options import checked
    from atoll.compiler.saving import save_package
    from atoll.runtime.compile import opened
    from atoll.store.sections import MAGIC
    from atoll.store.source import Source
    from atoll.tasks.shipping import files_for_tasks

    output = output or Path(f"{path.stem}.atoll")
    protect([path, sign, fallback], [output])
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as old:
            if old.read(len(MAGIC)) != MAGIC:
                raise InputError(f"{output} exists and is not a package; write to another file")
    with about(path), replacing(output, "wb") as file:
        options = checked(
            devices=device or None, threads=threads, preference=preference.value, **choice.keywords()
        )
        source, options = opened(path, options, fallback=fallback)
        files = files_for_tasks(source, options, sign, target or None) if sign else {}
        save_package(source, options, file, sign, target or None, files)
    label = Source(output, cache=False).label()
    targets = ", ".join(label.targets if label else ()) or "no target"
    say(f"wrote {output}: {size(output.stat().st_size)}, for {targets}, {'signed' if sign else 'unsigned'}")
    if not sign:
        say("Its native code runs only if signed (--sign KEY); as it is, it is recompiled where it is used.")


def keygen(
    name: Annotated[
        Path,
        Argument(metavar="KEY", help="The private key's file. The public key goes beside it, as .pub."),
    ] = Path("atoll.key"),
) -> None:
    """Make a pair of keys for signing packages."""
    from atoll.keys import generate_keys

    if not name.name or name.is_dir() or name.suffix == ".pub":
        raise InputError(f"{name} cannot be the private key's file; name one such as release.key")
    paths = name, name.with_suffix(".pub") if name.suffix in (".key", ".pem") else Path(f"{name}.pub")
    made: list[Path] = []
    try:
        for path, key, mode in zip(paths, generate_keys(), (0o600, 0o644), strict=True):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                made.append(path)
                file.write(key)
    except OSError as error:
        for path in made:
            path.unlink()
        if isinstance(error, FileExistsError):
            raise InputError(
                f"{error.filename} exists, and a key is never replaced; choose another name"
            ) from None
        raise
    say(f"private key: {paths[0]} (keep it secret; sign with `atoll compile --sign`)")
    say(f"public key:  {paths[1]} (give it to --public-key, or to public_key=)")

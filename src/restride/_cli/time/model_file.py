"""Tells model files apart by content, and opens those of torch.export and TorchScript."""

import importlib
import logging
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from restride._cli.terminal import CommandError

_HOW_TO_SAVE = "save the model with torch.export.save or torch.jit.save"
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"PK": "a damaged or unfinished archive; copy it again",
    b"\x80": f"a pickle, not an exported model; {_HOW_TO_SAVE}",
}
_ONNX_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a]")  # a version, and a field
_UNKNOWN_CLASS = re.compile(r"Deserializing ([\w.]+)\.\w+ in pytree is not registered")


class Model(NamedTuple):
    module: Any
    examples: list[Any] | None  # the tensors that it was exported with
    least_inputs: int
    most_inputs: float
    call: Callable[[Sequence[Any]], object]


def identify(path: str) -> str:
    """The file's kind. This needs no PyTorch, so a wrong file is refused at once."""
    try:
        with open(path, "rb") as file:
            names = _archive_names(file)
            file.seek(0)
            start = file.read(32)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}; check the path") from error
    if names is None and _ONNX_START.match(start):
        return "ONNX"
    if names is None:
        known = (what for magic, what in _OTHER_FILES.items() if start.startswith(magic))
        raise CommandError(f"{path} is {next(known, f'no PyTorch model; {_HOW_TO_SAVE}')}")
    inner = {name.partition("/")[2] for name in names}
    if "archive_format" in inner | names or "serialized_exported_program.json" in names:
        return "torch.export"
    if "constants.pkl" in inner:
        return "TorchScript"
    what = (
        "from torch.save, and holds no graph to run" if "data.pkl" in inner else "no PyTorch model"
    )
    raise CommandError(f"{path} is {what}; {_HOW_TO_SAVE}")


def _archive_names(file: BinaryIO) -> set[str] | None:
    try:
        with zipfile.ZipFile(file) as archive:
            return set(archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None


def load(torch: Any, path: str, kind: str, device: Any) -> Model:
    # PyTorch logs a traceback before it raises, and warns of things that only it can mend.
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            return (_load_script if kind == "TorchScript" else _load_export)(torch, file, device)
    except CommandError:
        raise
    except NotImplementedError as error:
        raise CommandError(f"cannot run {path}: {gist(error)}; time it as a statement") from error
    except Exception as error:  # each of its readers has its own
        raise CommandError(
            f"PyTorch {torch.__version__} cannot load {path} ({gist(error)}); copy it again, save "
            "it with this release, or import what defines its operators with -s"
        ) from error
    finally:
        logging.disable(silenced)


def _load_script(torch: Any, file: BinaryIO, device: Any) -> Model:
    # Only `map_location` moves a frozen model's constants, but it knows few kinds of device.
    place = device if device.type == "cuda" else "cpu"
    module = torch.jit.load(file, map_location=place).to(device).eval()
    if not hasattr(module, "forward"):
        raise NotImplementedError("it has no forward method")
    arguments = module.forward.schema.arguments[1:]
    least = sum(not argument.has_default_value() for argument in arguments)
    if least == 1 and str(arguments[0].type) == "List[Tensor]":  # as detectors take their images
        return Model(module, None, 1, math.inf, module)
    return Model(module, None, least, len(arguments), lambda inputs: module(*inputs))


def _load_export(torch: Any, file: BinaryIO, device: Any) -> Model:
    from torch.export.passes import move_to_device_pass
    from torch.utils import _pytree

    program = move_to_device_pass(_read_program(torch, file), device)
    # The placeholders describe the inputs even if the examples were left out of the file.
    kinds = [spec.kind.name for spec in program.graph_signature.input_specs]
    placeholders = program.graph.find_nodes(op="placeholder")
    leaves = [
        node.meta.get("val")
        for node, kind in zip(placeholders, kinds, strict=True)
        if kind == "USER_INPUT"
    ]
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    examples = [_example(torch, leaves[place]) for place in places]
    leaves = [_hint(leaf) if isinstance(leaf, torch.SymInt) else leaf for leaf in leaves]
    module, structure = program.module(), program.call_spec.in_spec
    is_flat = len(places) == len(leaves) and structure == _pytree.tree_structure(
        (tuple(places), {})
    )

    def call(inputs: Sequence[Any]) -> object:
        if is_flat:
            return module(*inputs)
        given = dict(zip(places, inputs, strict=True))
        args, kwargs = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return module(*args, **kwargs)

    return Model(module, examples, len(places), len(places), call)


def _read_program(torch: Any, file: BinaryIO) -> Any:
    """The classes of its inputs and results register themselves when their module is imported."""
    from restride._api.convert import define_operator

    define_operator()
    imported = set()
    while True:
        file.seek(0)
        try:
            with _failures_logged() as logged:
                return torch.export.load(file)
        except Exception as error:
            found = next(filter(None, map(_UNKNOWN_CLASS.search, [str(error), *logged])), None)
            if found is None:
                raise
        try:
            if found[1] in imported:
                raise ImportError("it is not registered on import")
            importlib.import_module(found[1])
            imported.add(found[1])
        except ImportError as error:
            raise CommandError(
                f"{file.name} needs a class of {found[1]} ({gist(error)}); install it, or register "
                "the class with -s, as in -s 'import my_model'"
            ) from error


@contextmanager
def _failures_logged() -> Iterator[list[str]]:
    """`torch.export.load` logs the cause, tries an older format, and raises that one's error."""
    logged: list[str] = []
    logger, silenced = logging.getLogger("torch.export"), logging.root.manager.disable

    def keep(record: logging.LogRecord) -> bool:
        logged.append(f"{record.getMessage()} {record.exc_info and record.exc_info[1]}")
        return False

    logger.addFilter(keep)
    logging.disable(logging.INFO)
    try:
        yield logged
    finally:
        logging.disable(silenced)
        logger.removeFilter(keep)


def _example(torch: Any, leaf: Any) -> Any:
    shape, strides = (list(map(_hint, lengths)) for lengths in (leaf.shape, leaf.stride()))
    return torch.empty_strided(shape, strides, dtype=leaf.dtype, device="meta")


def _hint(length: Any) -> int:
    """A dynamic length's value when the model was exported."""
    return int(length if isinstance(length, int) else length.node.hint)


def gist(error: BaseException) -> str:
    """One line of it. TorchScript puts a traceback before the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    return line.removeprefix("RuntimeError: ").strip().rstrip(".")[:300]

"""Makes a step to time from an ONNX file, which ONNX Runtime runs."""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._cli.terminal import CommandError
from restride._cli.time import inputs
from restride._cli.time.model_file import gist
from restride._core.dtypes import DType
from restride._core.layout import Shape

_TYPE_NAMES = {"float": "float32", "double": "float64"}


def prepare(args: argparse.Namespace, path: str) -> tuple[Callable[[], object], dict[str, Any]]:
    """The step and the facts about it."""
    shapes, device = inputs.parse_shapes(args.input_dims or []), (args.device or "cpu").lower()
    session = _open(path, device)
    if args.input_type or args.memory_format:
        warnings.warn(
            f"{path} fixes its inputs' dtypes and layout, so --input-type and --memory-format do "
            "not apply to it",
            stacklevel=1,
        )
    wanted = session.get_inputs()
    shapes = shapes or [_fixed_shape(each, path) for each in wanted]
    if len(shapes) != len(wanted):
        raise CommandError(
            f"{path} takes {', '.join(f'{each.name} {each.shape}' for each in wanted)} but "
            f"--input-dims describes {len(shapes)}; give a shape for each"
        )
    dtypes, source = [_dtype_of(each, path) for each in wanted], np.random.default_rng(0)
    inputs.check_fits(shapes, [dtype.itemsize for dtype in dtypes])
    feed = {}
    for each, shape, dtype in zip(wanted, shapes, dtypes, strict=True):
        values = np.asarray(source.standard_normal(shape, "float32"))
        feed[each.name] = np.asarray(values if dtype.kind == "f" else values > 0, dtype)
    return functools.partial(session.run, None, feed), {
        "file": path,
        "kind": "ONNX",
        "device": device,
        "threads": None,  # ONNX Runtime chooses, and does not say
        "include_transfers": device != "cpu",
        "inputs": [
            {"shape": x.shape, "dtype": x.dtype.name, "memory_format": "contiguous"}
            for x in feed.values()
        ],
    }


def _open(path: str, device: str) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise CommandError(
            f"an ONNX file needs ONNX Runtime ({error}); install Restride's `onnx` extra, or run "
            "`pip install onnxruntime`"
        ) from error
    name, _, number = device.partition(":")
    provider = f"{name.upper()}ExecutionProvider"
    is_known = name in ("cpu", "cuda") and (number or "0").isdecimal()
    if not is_known or provider not in onnxruntime.get_available_providers():
        raise CommandError(
            f"this ONNX Runtime cannot use the device {device!r}; choose cpu, or cuda:N with "
            "onnxruntime-gpu"
        )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it raises what matters
    # Its idle threads would spin through the turn of a model that it is compared with.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    settings = {"device_id": int(number or 0)} if name == "cuda" else {}
    try:
        session = onnxruntime.InferenceSession(path, options, [(provider, settings)])
    except Exception as error:  # it has a class for each cause
        raise CommandError(
            f"ONNX Runtime cannot load {path} ({gist(error)}); copy it again, with any file of "
            "weights beside it"
        ) from error
    if provider not in session.get_providers():
        raise CommandError(f"ONNX Runtime could not start on {device}; check its CUDA libraries")
    return session


def _fixed_shape(described: Any, path: str) -> Shape:
    if not all(isinstance(length, int) for length in described.shape):
        raise CommandError(
            f"{path} leaves lengths of {described.name} open, {described.shape}; give a shape for "
            "each input, as in --input-dims '1,128;1,128'"
        )
    return tuple(described.shape)


def _dtype_of(described: Any, path: str) -> DType:
    name = described.type.removeprefix("tensor(").removesuffix(")")
    name = _TYPE_NAMES.get(name, name)
    if name not in np.sctypeDict or np.dtype(name).kind not in "biuf":
        raise CommandError(
            f"{path} takes {described.name} as {described.type}, which cannot be made up; time it "
            "as a statement"
        )
    return np.dtype(name)

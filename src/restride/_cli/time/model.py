"""Makes a step to time from a saved model and random inputs."""

import argparse
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from restride._cli.terminal import CommandError, printable
from restride._cli.time import inputs, model_file, onnx_model
from restride._cli.time.model_file import Model, gist
from restride._core.layout import Shape

Prepared = tuple[Callable[[], object], dict[str, Any]]  # a step, and the facts about it


@contextmanager
def prepared(args: argparse.Namespace, path: str) -> Iterator[Prepared]:
    """In the block, gradients are off and a failure is a line."""
    kind = model_file.identify(path)
    with ExitStack() as scope:
        if kind == "ONNX":
            (step, facts), cure = onnx_model.prepare(args, path), "check --input-dims"
        else:
            step, facts, cure = _prepare_pytorch(args, path, kind, scope)

        def named_step() -> object:
            try:
                return step()
            except Exception as error:  # here it is known which of several models has failed
                raise _failure(error, facts, cure) from error

        try:
            yield named_step, facts
        except CommandError:
            raise
        except Exception as error:  # from queued work
            raise _failure(error, facts, cure) from error


def _failure(error: Exception, facts: dict[str, Any], cure: str) -> CommandError:
    return CommandError(
        f"{facts['file']} fails on {_describe_inputs(facts)}: {gist(error)}; {cure}"
    )


def _prepare_pytorch(
    args: argparse.Namespace, path: str, kind: str, scope: ExitStack
) -> tuple[Callable[[], object], dict[str, Any], str]:
    """The step, the facts about it, and what to try if it fails."""
    shapes = inputs.parse_shapes(args.input_dims or [])
    formats = inputs.parse_formats(args.memory_format or [])
    try:
        import torch
    except ImportError as error:
        raise CommandError(f"--model needs PyTorch ({error}); run `pip install torch`") from error
    dtypes = inputs.parse_dtypes(torch, args.input_type or [])
    device = _open_device(torch, args.device or "cpu")
    model = model_file.load(torch, path, kind, device)

    shapes = _shapes_for(model, shapes, path)
    dtypes = dtypes or [example.dtype for example in model.examples or []] or [torch.float32]
    dtypes = inputs.for_each(dtypes, len(shapes), "--input-type")
    is_laid_out = bool(formats)
    formats = inputs.formats_for(formats or _exported_formats(torch, model, shapes), shapes)
    inputs.check_fits(shapes, [dtype.itemsize for dtype in dtypes])
    if args.include_transfers and device.type == "cpu":
        warnings.warn("--include-transfers has nothing to move on the CPU", stacklevel=1)
    facts = {
        "file": path,
        "kind": kind,
        "device": str(device),
        "threads": torch.get_num_threads(),
        "include_transfers": args.include_transfers,
        "inputs": [
            {"shape": shape, "dtype": str(dtype).removeprefix("torch."), "memory_format": name}
            for shape, dtype, name in zip(shapes, dtypes, formats, strict=True)
        ],
    }
    exported = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in model.examples or [])
    hint = f" (it was exported with {exported.replace('torch.', '')})" if exported else ""
    cure = f"check --input-dims{', --memory-format' * is_laid_out} and --input-type{hint}"
    scope.enter_context(torch.no_grad())
    try:
        if is_laid_out:
            _lay_out_weights(torch, model, formats)
        source = torch.Generator().manual_seed(0)
        described = zip(shapes, dtypes, formats, strict=True)
        tensors = [_random(torch, source, *each) for each in described]
        return _step(torch, model, tensors, device, args.include_transfers), facts, cure
    except Exception as error:  # operators raise whatever they like
        raise _failure(error, facts, cure) from error


def describe(facts: dict[str, Any]) -> str:
    threads = f", {facts['threads']} thread{'s' * (facts['threads'] != 1)}"
    has_threads = facts["device"] == "cpu" and facts["threads"] is not None
    return printable(
        f"{facts['kind']} model on {facts['device']}{threads * has_threads}"
        f"{', with transfers' * facts['include_transfers']}: {_describe_inputs(facts)}"
    )


def _describe_inputs(facts: dict[str, Any]) -> str:
    each = (
        f"{x['shape']} {x['dtype']} {x['memory_format']}".removesuffix(" contiguous")
        for x in facts["inputs"]
    )
    return ", ".join(each) or "no inputs"


def _open_device(torch: Any, name: str) -> Any:
    try:
        device = torch.device(name.strip().lower())
        if device.type in ("meta", "opencl"):
            raise RuntimeError("it computes nothing there")
        return torch.empty(1, device=device).device
    except Exception as error:  # RuntimeError, AssertionError or ImportError, by the device
        raise CommandError(
            f"PyTorch cannot use the device {name!r} ({gist(error):.100}); choose one that it "
            "has, such as cpu, cuda:0 or mps"
        ) from error


def _shapes_for(model: Model, shapes: list[Shape], path: str) -> list[Shape]:
    if not shapes and model.examples is not None:
        return [tuple(example.shape) for example in model.examples]
    least, most = model.least_inputs, model.most_inputs
    if not least <= len(shapes) <= most:
        count = f"{least} input{'s' * (least != 1)}"
        if most > least:
            count = f"{least} {'or more' if most == math.inf else f'to {most}'} inputs"
        raise CommandError(
            f"{path} takes {count} but --input-dims describes {len(shapes)}; "
            "give a shape for each, as in --input-dims 1,3,224,224"
        )
    return shapes


def _exported_formats(torch: Any, model: Model, shapes: list[Shape]) -> list[str]:
    """A graph may hold views that work only on the layout that it was exported with."""

    def format_of(example: Any, shape: Shape) -> str:
        for name, ndim in inputs.MEMORY_FORMATS.items():
            is_like = ndim in (None, len(shape))
            if is_like and example.is_contiguous(memory_format=_format(torch, name)):
                return name
        return "contiguous"

    return list(map(format_of, model.examples or [], shapes))


def _format(torch: Any, name: str) -> Any:
    return getattr(torch, "contiguous_format" if name == "contiguous" else name)


def _random(torch: Any, source: Any, shape: Shape, dtype: Any, memory_format: str) -> Any:
    values = torch.randn(shape, generator=source)
    if not (dtype.is_floating_point or dtype.is_complex):
        values = values > 0  # 0 and 1 are valid as tokens, masks and labels alike
    return values.to(dtype, memory_format=_format(torch, memory_format), copy=True)


def _lay_out_weights(torch: Any, model: Model, formats: list[str]) -> None:
    """Otherwise each convolution would rearrange its weights on every call."""
    by_ndim = {inputs.MEMORY_FORMATS[name]: name for name in formats}
    for weight in model.module.parameters():
        if weight.ndim in inputs.MEMORY_FORMATS.values():
            layout = _format(torch, by_ndim.get(weight.ndim, "contiguous"))
            weight.data = weight.data.contiguous(memory_format=layout)


def _step(
    torch: Any, model: Model, tensors: list[Any], device: Any, includes_transfers: bool
) -> Callable[[], object]:
    from torch.utils._pytree import tree_map_only

    def upload() -> list[Any]:
        return [tensor.to(device) for tensor in tensors]

    if includes_transfers:
        return lambda: tree_map_only(torch.Tensor, torch.Tensor.cpu, model.call(upload()))
    uploaded = upload()
    return lambda: model.call(uploaded)

"""`restride convert`."""

import argparse
import sys
from collections import Counter
from collections.abc import Mapping

import restride
from restride._cli.terminal import refusing, tell
from restride._core.dtypes import DType, as_dtype, may_be_infinite

SUMMARY = "transpose, cast and rechunk an array, or convert a model, of any size"

_MOST_TENSORS_NAMED = 10
_MOST_ERRORS_NAMED = 5

_EXAMPLES = """\
examples:
  restride convert hwc.npy chw.npy --axes 2,0,1 --dtype float32
  restride convert stack.tif volume.zarr --axes 2,0,1 --chunks 64,64,64
  restride convert scan.h5:entry/counts scan.npy --dtype float32 --scale 0.001
  restride convert maps.nc:t2m series.zarr:t2m --chunks=-1,16,16 --max-memory 2GB
  restride convert ct.raw ct.tif --input-shape=-1,512,512 --input-dtype '>i2'
  restride convert volume.npy volume.npy --order F --force
  restride convert bf16.npy f32.npy --input-dtype bfloat16 --dtype float32
  restride convert model.safetensors small.safetensors --dtype bfloat16
  restride convert pytorch_model.bin model.safetensors
  restride convert model-fp8/ model-bf16/ --dequantize --dtype bf16
  restride convert model/ model-fp8/ --quantize fp8 --keep '*embed*'
"""


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write IN, transposed and cast, to OUT. The file may be larger than memory.\n"
        "OUT appears only when it is complete.\n\n"
        "An array is read from and written to .npy, Zarr, HDF5 or TIFF, and is also read from\n"
        "NIfTI, netCDF, .npz or raw bytes. FILE:NAME is one of the arrays in a file.\n\n"
        "A checkpoint is a model's folder, .safetensors, an index of shards, PyTorch's .bin,\n"
        ".pt or .pth, .gguf or .npz. There, --dtype casts the floating tensors only."
    )
    parser.epilog = _EXAMPLES
    add = parser.add_argument
    add("input", metavar="IN", type=_path, help="the file, FILE:NAME or model's folder to read")
    add("output", metavar="OUT", type=_path, help="the file, FILE:NAME or folder to write")
    add("--dtype", metavar="D", help="cast to D, such as float16 or bfloat16 (default: IN's)")
    add("--axes", metavar="2,0,1", type=_axes, help="new order of the axes, as in np.transpose")
    add(
        "--order",
        choices=("C", "F"),
        default="C",
        type=str.upper,
        help="store OUT in C or Fortran order (default: C)",
    )
    add("--saturate", action="store_true", help="clamp values to the finite range of the dtype")
    add(
        "--rounding",
        choices=("trunc", "nearest"),
        default="trunc",
        help="how floats become integers (default: trunc)",
    )
    add(
        "--input-dtype",
        metavar="D",
        help="the dtype of raw bytes, or of a .npy file that holds bfloat16 or a float8 type",
    )
    add("--force", action="store_true", help="replace OUT if it exists")
    add("--max-memory", metavar="SIZE", help="the most memory for the data (default: 512MiB)")
    add = parser.add_argument_group("arrays").add_argument
    add("--crop", metavar="10:20,:,::2", help="take this part of IN, before --axes")
    add("--scale", metavar="X", help="multiply by X, such as 0.001 or 1/255, before the cast")
    add("--shift", metavar="X", help="add X after --scale")
    add(
        "--chunks",
        metavar="64,64,64",
        help="chunks of a Zarr or HDF5 OUT; -1 is a whole axis (default: IN's)",
    )
    add("--shards", metavar="512,512,512", help="put the chunks of a Zarr OUT in shards")
    add(
        "--zarr-format",
        type=int,
        choices=(2, 3),
        help="version of a Zarr OUT (default: IN's, or else 3)",
    )
    add("--input-shape", metavar="100,512,512", help="read IN as raw bytes of --input-dtype")
    add(
        "--temp-dir",
        metavar="DIR",
        help="where rechunking puts its temporary file (default: beside OUT)",
    )
    add = parser.add_argument_group("checkpoints").add_argument
    add("--dequantize", action="store_true", help="apply the scales of quantised weights")
    add(
        "--quantize",
        choices=("fp8", "int8", "int4", "mxfp4", "nvfp4"),
        type=str.lower,
        help="quantise the linear layers, in a layout that transformers loads",
    )
    add(
        "--keep",
        metavar="PATTERN",
        action="append",
        help="leave the tensors that match, such as '*norm*', as they are",
    )
    add("--only", metavar="PATTERN", action="append", help="write only the tensors that match")
    add(
        "--rename",
        metavar="OLD=NEW",
        action="append",
        help="replace text in the names; ^OLD only at their start",
    )
    add(
        "--shard-size", metavar="SIZE", help="cut the output into shards of up to SIZE, such as 2GB"
    )


def run(args: argparse.Namespace) -> None:
    names: tuple[str, ...] = (
        "force",
        "saturate",
        "axes",
        "order",
        "rounding",
        "input_dtype",
        "shard_size",
    )
    names += ("crop", "scale", "shift", "chunks", "shards", "zarr_format", "input_shape")
    names += ("max_memory", "temp_dir", "dequantize", "quantize")
    flags = {name: getattr(args, name) for name in names}
    flags |= {name: getattr(args, name) or () for name in ("keep", "only", "rename")}
    with refusing():
        report = restride.convert_file(
            args.input,
            args.output,
            args.dtype,
            progress=bool(sys.stderr and sys.stderr.isatty()),
            **flags,
        )
    for note in report.notes:
        tell(f"restride convert: note: {note}")
    if report.errors:
        _tell_errors(report.errors, args.quantize)
    dtype = report._dtype if args.dtype is None else as_dtype(args.dtype, "--dtype")
    if dtype is None and (report.overflows or report.underflows):  # the dtype was the model's
        _warn(
            Counter(report.overflows) + Counter(report.underflows),
            "do not fit the dtype in config.json; pass --dtype bf16",
        )
    if dtype is not None:
        if report.overflows:
            _warn(report.overflows, _overflow(dtype, args.saturate))
        if report.underflows:
            _warn(report.underflows, f"were too small for {dtype.name}, and are now 0")


def _tell_errors(errors: Mapping[str, float], scheme: str) -> None:
    from restride._files.formats.interface import shown

    count = len(errors)
    tell(
        f"restride convert: quantised {count:,} weight{'s' * (count != 1)} to {scheme}; "
        "the largest relative errors are"
    )
    for name in sorted(errors, key=lambda name: -errors[name])[:_MOST_ERRORS_NAMED]:
        tell(f"  {errors[name]:.2%} in {shown(name)}")


def _overflow(dtype: DType, saturate: bool) -> str:
    from restride._files.losses import largest

    cure = "pass --saturate to clamp them"
    if dtype.kind in "iu":
        outcome = "are clamped" if saturate else f"integers wrapped and floats are clamped; {cure}"
        return f"were outside the range of {dtype.name}, so {'they ' * saturate}{outcome}"
    outcome = (
        "clamped" if saturate else f"now {'infinite' if may_be_infinite(dtype) else 'NaN'}; {cure}"
    )
    return f"overflowed {dtype.name}, whose largest is {largest(dtype):g}, and are {outcome}"


def _warn(by_name: Mapping[str, int], fate: str) -> None:
    from restride._files.formats.interface import shown

    counts = Counter(by_name)
    tell(f"restride convert: warning: {counts.total():,} of the values {fate}")
    if list(counts) == [""]:  # the file's one array
        return
    for name, count in counts.most_common(_MOST_TENSORS_NAMED):
        tell(f"  {count:,} in {shown(name)}")
    if len(counts) > _MOST_TENSORS_NAMED:
        tell(f"  the rest in {len(counts) - _MOST_TENSORS_NAMED:,} more")


def _path(text: str) -> str:
    if text in ("", "-"):
        raise argparse.ArgumentTypeError(f"expected the name of a file but found {text!r}")
    return text


def _axes(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.strip("()[] ").replace(",", " ").split())
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected integers such as 2,0,1 but found {text!r}"
        ) from None

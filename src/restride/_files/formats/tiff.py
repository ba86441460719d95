"""TIFF and BigTIFF, with OME's and ImageJ's metadata, through tifffile."""

import functools
import json
import logging
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from restride._files.atomic import Drafts
from restride._files.file import InputFile
from restride._files.formats.interface import (
    Contents,
    Format,
    NewArray,
    check_space,
    cut_short,
    refuse_to_delete,
)
from restride._files.formats.labels import STEPS, Labels, plain_attributes
from restride._files.formats.libraries import library, missing, reading
from restride._files.stores.dense import DenseFile
from restride._files.stores.store import Store
from restride._files.stores.tiff import Pages

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OME_KEYS = [name + end for name in STEPS.values() for end in ("", "Unit")]
_LETTERS = {"time": "T", "channel": "C", "sample": "S"}
_CLASSIC_BYTES = 2**32 - 2**25
_UNITS = {2: "in", 3: "cm"}
_DAMAGE = "page offset|offset to first|circular|corrupted|failed to read|exceeds"
_GEO_KEYS, _GDAL_NODATA = 34735, 42113


def read(file: InputFile, files: ExitStack) -> Contents:
    tifffile = library("tifffile", "tiff", file.name)
    with reading(file.name), _complaints() as complaints:
        tiff = files.enter_context(tifffile.TiffFile(file.name))
        series = {str(index): each for index, each in enumerate(tiff.series)}
        if len(series) > 1 and _are_planes(tiff.series):  # as when a loop writes page after page
            pages, key = [each[0] for each in tiff.series], tiff.series[0]
            stack = tifffile.TiffPageSeries(
                pages, (len(pages), *key.shape), key.dtype, f"I{key.axes}"
            )
            series = {"pages": stack, **series}
        is_one = len(series) == 1
        series = {"": series["0"]} if is_one else series
        arrays = {name: _store(each, name, file, tiff) for name, each in series.items()}
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        # tifffile reads the pages that are there, and only logs that others are not.
        if complaints or not series or len(tiff.filehandle.read(4)) < 4:
            raise ValueError(complaints[0] if complaints else "its list of pages is incomplete")
    return Contents(
        arrays,
        [file],
        fields={"imagej": tiff.is_imagej},
        is_one_array=is_one,
        labels=lambda name: _labels(tiff, series[name], int(name) if name.isdigit() else 0),
    )


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """Collects tifffile's errors, and keeps its remarks on odd tags off the terminal."""
    found = []

    def note(record: logging.LogRecord) -> bool:
        if re.search(_DAMAGE, message := record.getMessage()) and "TiffTag" not in message:
            found.append(re.sub(r"<tifffile.*?> ", "", message))
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        yield found
    finally:
        logger.removeFilter(note)


def _are_planes(series: list[Any]) -> bool:
    kinds = {(each.shape, each.dtype, each.keyframe.hash) for each in series}
    return len(kinds) == 1 and all(len(each) == 1 and not each.is_truncated for each in series)


def _store(series: Any, name: str, file: InputFile, tiff: Any) -> Store:
    page, subject = series.keyframe, f"{file.name}:{name}".removesuffix(":")
    if series.dataoffset is not None and series.transform is None and page.parent is tiff:
        dtype = series.dtype.newbyteorder(tiff.byteorder)
        dense = DenseFile(file, series.dataoffset, tuple(series.shape), dtype)
        if (needed := dense.offset + dense.nbytes) > file.size:
            raise cut_short(file.name, f": it needs {needed:,} bytes but has {file.size:,}")
        return dense
    if absent := sum(each is None for each in series):
        raise ValueError(
            f"{subject} lacks {absent:,} of its {len(series):,} planes; "
            "copy it again, or put the other files of its set beside it"
        )
    last = series[len(series) - 1]
    ends = map(sum, zip(last.dataoffsets, last.databytecounts, strict=True))
    if max(ends, default=0) > last.parent.filehandle.size:
        raise cut_short(file.name, " inside a page")
    return Pages(series, subject, functools.partial(_decoding, file.name))


@contextmanager
def _decoding(path: str) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except Exception as error:
            if "imagecodecs" in str(error) and find_spec("imagecodecs") is None:
                raise missing("imagecodecs", "tiff", path) from error
            raise


def _labels(tiff: Any, series: Any, index: int) -> Labels:
    """Axes have tifffile's letters, in lower case as in OME-Zarr. Steps get OME's names."""
    page, attributes, others = series.keyframe, dict[str, Any](), []
    names: list[str | None] = [None if a in "QI" else a.lower() for a in series.axes]
    unit = _UNITS.get(page.resolutionunit)
    if series.kind == "ome":
        with suppress(LookupError, TypeError, ValueError, SyntaxError):
            attributes = _ome_attributes(tiff.ome_metadata, index)
        others.append("the rest of the OME-XML")
    elif series.kind == "imagej":
        attributes = dict(tiff.imagej_metadata or {})
        for name in ("ImageJ", "images", "channels", "slices", "frames", "hyperstack"):
            attributes.pop(name, None)
        views = [n for n in ("LUTs", "Ranges", "Labels", "ROI", "Overlays") if n in attributes]
        others += [f"ImageJ's {name}" for name in views if attributes.pop(name) is not None]
        unit = str(attributes.pop("unit", "")).replace("\\u00B5", "µ")
        unit = {"um": "µm", "micron": "µm", "microns": "µm"}.get(unit, unit)
        if "spacing" in attributes:
            attributes[STEPS["z"]] = attributes.pop("spacing")
            attributes |= {f"{STEPS['z']}Unit": unit} if unit else {}
        if "finterval" in attributes:
            attributes[STEPS["t"]] = attributes.pop("finterval")
    elif series.kind == "shaped":
        attributes = dict(tiff.shaped_metadata[index])
        given = attributes.pop("axis_names", None)
        names = given if isinstance(given, list) and len(given) == len(names) else names
        for name in ("shape", "axes", "truncated"):
            attributes.pop(name, None)
    elif page.description:
        attributes["ImageDescription"] = page.description
    for axis, per_unit in zip("xy", page.resolution, strict=True):
        if (
            unit
            and per_unit
            and series.kind != "ome"
            and (per_unit != 1 or series.kind == "imagej")
        ):
            attributes = {STEPS[axis]: 1 / per_unit, f"{STEPS[axis]}Unit": unit, **attributes}
    kinds = {
        "the smaller levels of its pyramid": series.is_pyramidal,
        "its palette": page.photometric == 3,
        "that its zero is white": page.photometric == 0,
        f"that {page.nodata} marks missing values": _GDAL_NODATA in page.tags,
        "its GeoTIFF tags": _GEO_KEYS in page.tags,
    }
    others += [words for words, is_there in kinds.items() if is_there]
    return Labels(tuple(names) if any(names) else (), attributes, others)


def _ome_attributes(text: str, index: int) -> dict[str, Any]:
    from xml.etree import ElementTree

    pixels = ElementTree.fromstring(text).findall("{*}Image/{*}Pixels")[index]
    found: dict[str, Any] = {}
    for axis, name in STEPS.items():
        if name in pixels.attrib:
            found[name] = float(pixels.attrib[name])
            found[f"{name}Unit"] = pixels.get(f"{name}Unit", "s" if axis == "t" else "µm")
    channels = [each.get("Name") for each in pixels.findall("{*}Channel")]
    return found | ({"channel_names": channels} if channels and all(channels) else {})


@contextmanager
def write(new: NewArray) -> Iterator[Store]:
    """The pages are not compressed, and lie one after another, so any block can be written."""
    tifffile = library("tifffile", "tiff", new.path)
    new.check_dtype("TIFF", "iufc", "uint8" if new.dtype.kind == "b" else "float32")
    new.refuse("TIFF", "chunks", "shards", "order", "zarr_format")
    if not new.nbytes or len(new.shape) < 2:
        raise ValueError(f"a TIFF image cannot have shape {new.shape}; write .npy or .zarr instead")
    if new.force and os.path.isfile(new.path):
        refuse_to_delete(new.path, _names_in(new.path), can_join=False)
    dtype, settings = new.dtype.newbyteorder("="), _settings(new)
    with Drafts(overwrite=new.force, is_derived=True) as drafts:
        draft = drafts.add(new.path, 0, is_named=True)
        check_space(draft.hidden, new.nbytes)
        try:
            with warnings.catch_warnings(action="ignore"):
                offset, _ = tifffile.imwrite(
                    draft.hidden, shape=new.shape, dtype=dtype, returnoffset=True, **settings
                )
        except (tifffile.OmeXmlError, ValueError) as error:
            raise ValueError(
                f"{new.path} cannot hold {dtype} in shape {new.shape} ({error}); "
                "end its name in plain .tif, or change --dtype or --axes"
            ) from error
        yield DenseFile(draft, offset, new.shape, dtype)
        drafts.commit()


def _names_in(path: str) -> list[str]:
    """Pages that make a stack are one array, and a damaged file has none."""
    with suppress(ValueError, OSError), ExitStack() as files:
        names = list(read(files.enter_context(InputFile(path)), files).arrays)
        return names[:1] if "pages" in names else names
    return []


def _settings(new: NewArray) -> dict[str, Any]:
    """OME if the name asks for it, and ImageJ's kind if the source is and the result can be."""
    names, attributes = new.labels.axes, plain_attributes(new.labels.attributes)
    lost = list(new.labels.attributes.keys() - attributes.keys())
    letters = "".join(_LETTERS.get(str(name).lower(), str(name).upper()) for name in names)
    is_rgb = new.shape[-1] in (3, 4) and len(new.shape) > 2
    is_rgb &= names[-1] in ("s", "sample") if names else new.dtype == "u1"
    pages = math.prod(new.shape[: -3 if is_rgb else -2])
    settings: dict[str, Any] = {
        "photometric": "rgb" if is_rgb else "minisblack",
        "bigtiff": new.nbytes + pages * 512 > _CLASSIC_BYTES,
    }
    fits = len(letters) == len(set(letters)) == len(names) and letters.endswith("YX" + "S" * is_rgb)
    if re.search(r"(?i)\.ome\.\w+$", new.path):
        metadata = {name: attributes.pop(name) for name in _OME_KEYS if name in attributes}
        if fits and set(letters) <= set("TZCYXS"):
            metadata["axes"] = letters
            if "channel_names" in attributes:
                metadata["Channel"] = {"Name": attributes.pop("channel_names")}
        elif names:
            lost, metadata = lost + list(metadata), {}
            new.notes.append("OME's axes are T, Z and C before Y and X, so the names were left out")
        new.leave_out([*lost, *attributes], "OME-TIFF has no place for")
        return settings | {"ome": True, "metadata": metadata}
    imagej_dtypes = ("uint8",) if is_rgb else ("uint8", "uint16", "float32")
    is_imagej = new.fields.get("imagej") and new.dtype.name in imagej_dtypes
    if is_imagej and fits and re.fullmatch("T?Z?C?YXS?", letters) and not settings["bigtiff"]:
        return settings | _imagej_settings(attributes, letters)
    new.leave_out([*lost, *attributes.keys() & {"shape", "axes"}], "TIFF cannot hold")
    metadata = {name: value for name, value in attributes.items() if name not in ("shape", "axes")}
    if names:
        is_lettered = len(letters) == len(names) and letters.isalpha() and letters.isascii()
        metadata |= {"axes": letters} if is_lettered else {}
        if [name or "" for name in names] != list(letters.lower()):
            metadata["axis_names"] = names
    # The description is made here, since tifffile would take an order of axes for one of samples.
    description = json.dumps({"shape": new.shape, **metadata})
    return settings | {"ome": False, "metadata": None, "description": description}


def _imagej_settings(attributes: dict[str, Any], letters: str) -> dict[str, Any]:
    steps = {axis: attributes.pop(name, None) for axis, name in STEPS.items()}
    units = [attributes.pop(f"{name}Unit", None) for name in STEPS.values()]
    unit = next((each.replace("µ", "u") for each in units[:3] if each), None)
    more = {"spacing": steps["z"], "finterval": steps["t"], "unit": unit, "axes": letters}
    metadata = attributes | {name: value for name, value in more.items() if value is not None}
    resolution = 1 / (steps["x"] or 1), 1 / (steps["y"] or 1)
    return {"imagej": True, "metadata": metadata, "resolution": resolution}


FORMAT = Format(
    "tiff",
    r"\.(tiff?|btf|tf[28])",
    lambda start: start.startswith(_SIGNATURES),
    read,
    write=write,
    is_volume=True,
)

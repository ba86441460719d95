"""Buffers from PyTorch's profiler traces and CUDA memory snapshots. Time counts their events."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from restride._core.errors import warn_caller
from restride.memory._buffers import MAX_BUFFERS, Buffers, check_count
from restride.memory._formats.pickles import plain_values

# An address, and the bytes allocated there, or 0 where they are freed.
_Events = list[tuple[int, int]]

_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}  # c10::DeviceType
_MEMORY_EVENT = re.compile(r'"name":\s*"\[memory\]"')
_CPU_ALIGNMENT, _GPU_ALIGNMENT = 64, 512  # what PyTorch's own allocators give


def find_memory_events(text: str) -> list[Any] | None:
    """In a whole trace that is not JSON, as PyTorch escapes no quote or backslash in a name."""
    closing = text[text.rfind('"ph"') :]
    is_whole = re.search(r"\}\s*\]", closing) and closing.rstrip().endswith("}")
    if '"traceEvents"' not in text or not is_whole:
        return None
    events, decoder, end = [], json.JSONDecoder(strict=False), 0
    for name in _MEMORY_EVENT.finditer(text):
        try:
            event, end = decoder.raw_decode(text, text.rindex("{", end, name.start()))
        except (ValueError, RecursionError):
            return None
        events.append(event)
    return events


def read_profile(events: list[Any], device: str | None) -> Buffers:
    timed = []
    for number, event in enumerate(events):
        if not isinstance(event, dict) or event.get("name") != "[memory]":
            continue
        try:
            args = event["args"]
            kind, index = int(args["Device Type"]), int(args["Device Id"])
            name = "cpu" if kind == 0 else f"{_DEVICE_TYPES.get(kind, f'type{kind}')}:{index}"
            if not math.isfinite(time := float(event["ts"])):
                raise ValueError
            timed.append((time, name, int(args["Addr"]), int(args["Bytes"])))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ValueError(
                f"event {number}: expected ts, and Addr, Bytes, Device Type and Device Id in args; "
                "export the trace again"
            ) from None
    if not timed:
        raise ValueError("it has no memory events; run the profiler with profile_memory=True")
    timed.sort(key=lambda event: event[0])
    by_device: dict[str, _Events] = {}
    for _, name, address, size in timed:
        if size:
            by_device.setdefault(name, []).append((address, max(size, 0)))
    return _pair(by_device, device)


def read_snapshot(data: bytes, device: str | None) -> Buffers:
    try:
        snapshot = plain_values(data)
    except ValueError as error:
        raise ValueError(
            f"it is not a pickle of plain values: {error}; "
            "write it with torch.cuda.memory._dump_snapshot"
        ) from None
    traces = snapshot.get("device_traces") if isinstance(snapshot, dict) else None
    if not isinstance(traces, list):
        raise ValueError(
            "it is a pickle without device_traces; write it with torch.cuda.memory._dump_snapshot"
        )
    by_device: dict[str, _Events] = {}
    room = len(data)  # a small pickle can name one long list many times
    for index, entries in enumerate(traces):
        try:
            if (room := room - len(entries)) < 0:
                raise ValueError
            by_device[f"cuda:{index}"] = _snapshot_events(entries)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ValueError(
                f"device_traces[{index}]: expected entries with action, addr and size; "
                "dump the snapshot again"
            ) from None
    if not any(by_device.values()):
        raise ValueError(
            "it has no allocations; call torch.cuda.memory._record_memory_history() before the step"
        )
    device = _choose(by_device, device)
    index = int(device.partition(":")[2])
    if older := _older_bytes(traces[index], snapshot.get("segments"), index, len(data)):
        warn_caller(
            f"{older:,} bytes on {device} were allocated before the snapshot's history begins, so "
            "they are not in the trace; add them to the plan's height, or record from the start",
            UserWarning,
        )
    return _pair(by_device, device)


def _older_bytes(entries: Any, segments: Any, device: int, room: int) -> int:
    """Of the blocks that are freed without an allocation, or are still in use without one."""
    live, total = set(), 0
    try:
        for entry in entries:
            if entry["action"] == "alloc":
                live.add(int(entry["addr"]))
            elif entry["action"] == "free_completed" and int(entry["addr"]) in live:
                live.remove(int(entry["addr"]))
            elif entry["action"] == "free_completed":
                total += int(entry.get("size", 0))
        for segment in segments or ():
            address = int(segment.get("address", 0))
            if (room := room - len(segment["blocks"])) < 0:
                raise ValueError
            for block in segment["blocks"] if segment.get("device", 0) == device else ():
                address = int(block.get("address", address))
                if block["state"] != "inactive" and address not in live:
                    total += int(block.get("requested_size", block["size"]))
                address += int(block["size"])
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(
            "segments: expected blocks with a size and a state; dump the snapshot again"
        ) from None
    return total


def _snapshot_events(entries: Any) -> _Events:
    # Other streams may use a block between free_requested and free_completed.
    events = []
    for entry in entries:
        if entry["action"] == "free_completed":
            events.append((int(entry["addr"]), 0))
        elif entry["action"] == "alloc":
            if int(entry["size"]) < 0:
                raise ValueError
            events.append((int(entry["addr"]), int(entry["size"])))
    return events


def _pair(by_device: Mapping[str, _Events], device: str | None) -> Buffers:
    device = _choose(by_device, device)
    events = by_device[device]
    lower: list[int] = []
    upper: list[int] = []
    sizes: list[int] = []
    live: dict[int, int] = {}
    for time, (address, size) in enumerate(events):
        # A free may lack its allocation, made before the recording. A reused address was freed.
        if address in live:
            upper[live.pop(address)] = time
        if size:
            live[address] = len(sizes)
            lower.append(time)
            upper.append(len(events))
            sizes.append(size)
            if len(sizes) > MAX_BUFFERS:
                check_count(len(sizes))
    alignment = _CPU_ALIGNMENT if device == "cpu" else _GPU_ALIGNMENT
    return Buffers(lower, upper, sizes, alignment=alignment)


def _choose(by_device: Mapping[str, _Events], device: str | None) -> str:
    totals = {name: sum(size for _, size in events) for name, events in by_device.items()}
    names = [name for name, total in totals.items() if total]
    if not names:
        raise ValueError("it has frees but no allocations; start recording before the step")
    if device is None:
        busiest = max(names, key=totals.__getitem__)
        if len(names) > 1:
            warn_caller(
                f"the trace covers {', '.join(names)}, and {busiest} allocates most, so that is "
                "what was read; name a device to choose",
                UserWarning,
            )
        return busiest
    for name in (str(device).lower(), f"{device}:0".lower()):
        if name in names:
            return name
    raise ValueError(f"it has no allocations on {device}; choose from {', '.join(names)}")

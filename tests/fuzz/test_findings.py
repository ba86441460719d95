"""What the fuzzers have found."""

import json
import types

import numpy as np
import pytest

import restride as rs

HUGE = 10**5000  # Python refuses to print it
MEMORY = np.zeros(8, np.uint8)


@pytest.fixture(params=["__array_interface__", "__cuda_array_interface__"])
def protocol(request):
    return request.param


def described(protocol, dtype=None, **changes):
    fields = {"version": 3, "shape": (1,), "typestr": "|V8", "data": (MEMORY.ctypes.data, False)}
    return types.SimpleNamespace(**{protocol: fields | changes}, dtype=dtype)


def test_an_interface_that_is_no_dict_has_a_cure(protocol):
    with pytest.raises(TypeError, match="must be a dict, not str; report this"):
        rs.view(types.SimpleNamespace(**{protocol: ""}))


@pytest.mark.parametrize("field", ["version", "shape", "typestr", "data", "strides", "descr"])
def test_a_value_that_cannot_be_printed_is_refused_by_field(protocol, field):
    for value in (-HUGE, [[HUGE]]):
        with pytest.raises((TypeError, ValueError), match=f"`{field}` must be .* not a huge"):
            rs.view(described(protocol, **{field: value}))


def test_an_array_in_descr_is_refused_by_field(protocol):
    for descr in (np.arange(3), [np.arange(2)], [(np.arange(3), "|V8")]):
        with pytest.raises(ValueError, match="`descr` must be"):
            rs.view(described(protocol, descr=descr))


def test_a_dtype_attribute_that_is_no_dtype_is_ignored(protocol):
    for dtype in (HUGE, {"names": ["a"], "formats": ["u1"], "itemsize": 2**70}):
        assert rs.view(described(protocol, dtype)).dtype == "V8"


@pytest.mark.posix
@pytest.mark.parametrize("shard", [".", "index.json/a", "loop", pytest.param("n" * 999, id="long")])
def test_a_shard_that_cannot_be_a_file_is_blamed_on_the_index(tmp_path, shard):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(ValueError, match=r"index\.json names the shard .* cannot be a file"):
        rs.load(tmp_path / "index.json")


def test_a_name_may_hold_a_surrogate_pair_but_not_half_of_one(tmp_path):
    def load(name):
        text = json.dumps({name: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}}).encode()
        (path := tmp_path / ascii(name).replace("\\", "")).write_bytes(
            len(text).to_bytes(8, "little") + text
        )
        return rs.load(path)

    assert list(load("\U0001f600")) == ["\U0001f600"]
    with pytest.raises(ValueError, match="not UTF-8"):
        load("\ud83d")

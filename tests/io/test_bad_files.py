"""A bad file gets an error that names it and the cause, without a crash or a large allocation."""

import io
import json
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import safetensors.torch
import torch
from files import assert_same, call, convert, save, scenario, weights

LIMIT = 100 * 2**20
# A child's ru_maxrss starts at its parent's peak, so the parent must be a small process.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], timeout=60).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
Refuses = Callable[..., None]


def measure(path: Path, status: int) -> tuple[str, int]:
    """Converts the file. Returns the error, and the peak memory in MiB."""
    out = path.with_name("out.pt")
    command = ["torchrig", "convert", path, out]
    result = call(sys.executable, "-S", "-c", MEASURE, *command, status=status)
    assert out.exists() == (status == 0)
    return result.err, int(result.out) // 1024


@pytest.fixture(scope="module")
def refuses(tmp_path_factory: pytest.TempPathFactory) -> Refuses:
    _, clean = measure(save(weights(), tmp_path_factory.mktemp("clean") / "in.pt"), 0)

    def check(path: Path, cause: str, named: Path | None = None) -> None:
        message, peak = measure(path, 2)
        prefix = f"torchrig: {named or path}: "
        assert message.startswith(prefix) and message.count("\n") == 1
        assert re.search(cause, message.removeprefix(prefix))
        assert peak < clean + 64

    return check


def write(path: Path, content: bytes) -> Path:
    path.write_bytes(content)
    return path


def with_header(header: Any, data: int = 8) -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


def entry(shape: Any, start: int = 0, end: int = 8, dtype: Any = "F32") -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def saved(value: Any, zipped: bool = True) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


def archive(records: dict[str, bytes | None]) -> bytes:
    """A torch.save of {"w": 77 floats}, with some records replaced or left out."""
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved({"w": torch.ones(77)}))) as old,
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            content = records.get(name.partition("/")[2], old.read(name))
            if content is not None:
                new.writestr(name, content)
    return buffer.getvalue()


def pickled(opcodes: bytes) -> bytes:
    return archive({"data.pkl": pickle.PROTO + b"\2" + opcodes + pickle.STOP})


def view(offset: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    class View:
        def __reduce__(self) -> Any:
            rebuild, arguments = torch.ones(4).__reduce_ex__(2)
            return rebuild, (arguments[0], offset, sizes, strides, *arguments[4:])

    return saved({"w": View()})


def nested(depth: int) -> bytes:
    return pickled(pickle.NONE + pickle.TUPLE1 * depth)


def doubled(leaf: Any) -> Any:
    for _ in range(60):
        leaf = [leaf, leaf]
    return leaf


def flipped(content: bytes, after: bytes) -> bytes:
    damaged = bytearray(content)
    damaged[content.index(after) + len(after)] ^= 1
    return bytes(damaged)


WHOLE = safetensors.torch.save(weights())
BAD_FILES = {
    "empty": (b"", "empty"),
    "three bytes": (WHOLE[:3], "truncated"),
    "zeros": (bytes(4096), "neither safetensors nor"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "LFS"),
    "html page": (b"\n<!DOCTYPE html><html><title>403</title></html>", "HTML"),
    "json error": (b'{"error": "Entry not found"}', "no .weight_map"),
    "gzip": (b"\x1f\x8b\x08" + bytes(30), "gzip"),
    "cut header": (WHOLE[:40], "truncated"),
    "cut data": (WHOLE[:-1], "truncated"),
    "trailing data": (WHOLE + b"x", "belongs to no tensor"),
    "header of 99 MB": ((99 * 10**6).to_bytes(8, "little") + b"{}", "truncated"),
    "header of 2^64": (b"\xff" * 8 + b"{}", "limit of 100 MB"),
    "broken json": (with_header(b'{"a": {]'), "JSON is damaged"),
    "name not utf-8": (with_header(b'{"\xff": {}}'), "JSON is damaged"),
    "deep json": (with_header(b'{"a":' + b"[" * 100_000), "limit of 256"),
    "overlap": (with_header({"a": entry([2]), "b": entry([2], 4, 12)}, 12), "overlap"),
    "offsets out of range": (with_header({"a": entry([2**38], 0, 2**40)}), "out of range"),
    "offsets reversed": (with_header({"a": entry([2], 8, 0)}), "not a range"),
    "shape against offsets": (with_header({"a": entry([1])}), "needs 4 bytes"),
    "shape overflows": (with_header({"a": entry([2**62 + 1, 2])}), "overflows"),
    "shape negative": (with_header({"a": entry([-2])}), "negative"),
    "unknown dtype": (with_header({"a": entry([2], dtype="F33")}), "F33"),
    "dtype not text": (with_header({"a": entry([2], dtype=4)}), "damaged"),
    "cut zip": (saved(weights())[:-30], "truncated"),
    "cut legacy pickle": (saved(weights(), zipped=False)[:200], "truncated"),
    "cut legacy data": (saved(weights(), zipped=False)[:-1], "truncated"),
    "plain pickle": (pickle.dumps({"a": 1}), "plain pickle"),
    "zip without a pickle": (archive({"data.pkl": None}), "data.pkl"),
    "zip without a storage": (archive({"data/0": None}), "data/0"),
    "short storage": (archive({"data/0": bytes(8)}), "out of range"),
    "big-endian": (archive({"byteorder": b"big"}), "big-endian"),
    "view past its storage": (view(3, (2,), (1,)), "out of range"),
    "view before its storage": (view(-1, (2,), (1,)), "damaged"),
    "view overflows": (view(0, (2**40, 2**40), (1, 1)), "overflows"),
    "view repeats a terabyte": (view(0, (2**38,), (0,)), "limit of 1 GiB"),
    "unknown opcode": (pickled(b"\xff"), "unknown opcode"),
    "text of 4 GB": (pickled(pickle.BINUNICODE + b"\xff" * 4), "early end"),
    "far memo index": (pickled(pickle.NONE + pickle.LONG_BINPUT + b"\xff" * 4), "damaged"),
    "nesting of 257": (nested(257), "limit of 256"),
    "nesting of 100,000": (nested(100_000), "limit of 256"),
    "doubled lists": (saved(doubled([])), "limit"),
    "doubled tensors": (saved(doubled(torch.ones(1))), "limit"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_error_names_the_file_and_the_cause(tmp_path: Path, refuses: Refuses, name: str) -> None:
    content, cause = BAD_FILES[name]
    refuses(write(tmp_path / "bad.bin", content), cause)


@pytest.mark.parametrize(
    "start", [(LIMIT + 1).to_bytes(8, "little") + b"{", b'{"weight_map": '], ids=["header", "index"]
)
def test_json_past_100_mb_is_refused_unread(tmp_path: Path, refuses: Refuses, start: bytes) -> None:
    os.truncate(write(tmp_path / "bad.bin", start), LIMIT + 100)
    refuses(tmp_path / "bad.bin", "limit of 100 MB")


def test_pickle_past_100_mb_is_refused_unread(tmp_path: Path, refuses: Refuses) -> None:
    refuses(write(tmp_path / "bad.pt", pickled(bytes(LIMIT))), "limit of 100 MB")


def test_header_of_100_mb_is_read(tmp_path: Path) -> None:
    header = json.dumps({"a": entry([2])}).encode().ljust(100 * 10**6)
    path = write(tmp_path / "wide.safetensors", with_header(header))
    assert_same(convert(path), {"a": torch.zeros(2)})
    path.unlink()


def test_nesting_of_256_is_read(tmp_path: Path) -> None:
    call("torchrig", "inspect", write(tmp_path / "deep.pt", nested(256)))


def test_dict_that_holds_itself_gives_its_tensors_once(tmp_path: Path) -> None:
    value: dict[str, Any] = weights()
    value["self"] = [value]
    path = save(value, tmp_path / "in.pt")
    assert_same(convert(path), weights())
    assert "skipped" in scenario("copy_object", in_=path, out=tmp_path / "out.pt").err


def test_doubled_lists_are_refused_as_an_object_too(tmp_path: Path) -> None:
    path = save(doubled([]), tmp_path / "in.pt")
    message = scenario("copy_object", status=1, in_=path, out=tmp_path / "out.pt").err
    assert str(path) in message and "limit" in message


def test_pickle_that_fails_its_zip_checksum_is_refused(tmp_path: Path, refuses: Refuses) -> None:
    content = flipped(saved(weights()), after=b"fc.w")
    assert zipfile.ZipFile(io.BytesIO(content)).testzip() is not None
    refuses(write(tmp_path / "bad.pt", content), "damaged")


@pytest.mark.parametrize("form", ["../{name}", "below/../../{name}", "{path}"])
def test_index_may_not_point_outside_its_folder(
    tmp_path: Path, refuses: Refuses, form: str
) -> None:
    outside = save(weights(), tmp_path / "outside.safetensors")
    (tmp_path / "model" / "below").mkdir(parents=True)
    index = tmp_path / "model" / "index.json"
    shard = form.format(name=outside.name, path=outside)
    index.write_text(json.dumps({"weight_map": {"fc.bias": shard}}))
    refuses(index, "outside the index's folder")


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("absent.bin", "No such file"), ("index.json", "is JSON"), ("other.pt", "should be here")],
)
def test_bad_shard_is_named(tmp_path: Path, refuses: Refuses, shard: str, cause: str) -> None:
    save(weights(), tmp_path / "other.pt")
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    refuses(tmp_path / "index.json", cause, named=tmp_path / shard)


@pytest.mark.parametrize(("names", "cause"), [([], "no file"), (["a.pt", "b.pt"], "a.pt, b.pt")])
def test_folder_needs_one_file_of_weights(
    tmp_path: Path, refuses: Refuses, names: list[str], cause: str
) -> None:
    (tmp_path / "model").mkdir()
    for name in names:
        save(weights(), tmp_path / "model" / name)
    refuses(tmp_path / "model", cause)


def test_fifo_is_refused_without_waiting_for_a_writer(tmp_path: Path, refuses: Refuses) -> None:
    os.mkfifo(tmp_path / "pipe.pt")
    refuses(tmp_path / "pipe.pt", "not a regular file")

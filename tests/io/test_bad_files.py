"""A bad file gets an error that names it and the cause, without a crash or a large allocation."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import re
import sys
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import pytest
import safetensors.torch
import torch
import torch.package
from files import Reduced, assert_same, call, convert, load_cases, save, scenario, weights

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
    "deep json": (with_header(b'{"a":{"b":' + b"[" * 100_000), "limit of 256"),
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


@pytest.mark.filterwarnings("ignore:.*([Ss]parse|quantize|TypedStorage)")
def test_tensor_whose_parts_disagree_is_named(tmp_path: Path) -> None:
    def sparse(layout: torch.layout, *indices: Any) -> Reduced:
        parts = (*map(torch.tensor, indices), torch.ones(2), (2, 2))
        return Reduced(torch._utils._rebuild_sparse_tensor, (layout, parts))

    make_array, arguments, state = numpy.ones(2).__reduce__()
    ones = torch.ones(2)
    quantized = torch.quantize_per_channel(ones, ones, ones.long(), 0, torch.qint8)
    make_quantized, fields = quantized.__reduce_ex__(2)
    far_axis = (*fields[4][:3], 5)
    bad = {
        "index": sparse(torch.sparse_coo, [[0, 1], [0, 9]]),
        "row": sparse(torch.sparse_csr, [0, 9, 2], [0, 1]),
        "array": Reduced(make_array, arguments, (state[0], (9,), *state[2:])),
        "axis": Reduced(make_quantized, (*fields[:4], far_axis, *fields[5:])),
    }
    paths = [save({name: value}, tmp_path / f"{name}.pt") for name, value in bad.items()]
    for path, found in zip(paths, load_cases(*paths), strict=True):
        assert str(path) in found.error and f'"{path.stem}"' in found.error


def zipped(records: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, content in records.items():
            file.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_known_format_is_named_and_not_called_damaged(tmp_path: Path) -> None:
    hdf5 = b"\x89HDF\r\n\x1a\n" + bytes(600)
    keras = zipped({"metadata.json": b"{}", "config.json": b"{}", "model.weights.h5": hdf5})
    # Where the tests have no writer of a format, the file has only its true first bytes.
    contents = {
        "tf_model.h5": ("HDF5", hdf5),
        "model.onnx": ("ONNX", b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x0c\x12\x0amain_graph"),
        "flax_model.msgpack": ("msgpack", b"\x81\xa6params\x81\xa6kernel\xc7\x20\x01" + bytes(32)),
        "model.tflite": ("TensorFlow Lite", b"\x1c\0\0\0TFL3" + bytes(64)),
        "model.gguf": ("GGUF", b"GGUF\3\0\0\0" + bytes(64)),
        "model.keras": ("Keras", keras),
        "model.zip": (
            "zip",
            zipped({"model/config.json": b"{}", "model/model.safetensors": WHOLE}),
        ),
        "model.gz": ("gzip", gzip.compress(WHOLE)),
        "model.xz": ("xz", lzma.compress(WHOLE)),
        "model.bz2": ("bzip2", bz2.compress(WHOLE)),
        "model.zst": ("zstd", b"\x28\xb5\x2f\xfd\x20\x40\x01\x02\0" + bytes(64)),
        "model.7z": ("7z", b"7z\xbc\xaf\x27\x1c\0\4" + bytes(64)),
    }
    formats = {write(tmp_path / name, data): word for name, (word, data) in contents.items()}
    numpy.save(tmp_path / "w.npy", numpy.ones(3))
    numpy.savez(tmp_path / "w.npz", w=numpy.ones(3))
    with tarfile.open(tmp_path / "model.pth.tar", "w") as tar:
        tar.add(tmp_path / "w.npy", "w.npy")
    with torch.package.PackageExporter(tmp_path / "package.pt") as package:
        package.extern("**")
        package.save_pickle("model", "model.pkl", weights())
    formats |= {
        tmp_path / "w.npy": "NumPy",
        tmp_path / "w.npz": "NumPy",
        tmp_path / "model.pth.tar": "tar",
        tmp_path / "package.pt": "torch.package",
    }
    for (path, word), found in zip(formats.items(), load_cases(*formats), strict=True):
        assert str(path) in found.error
        cause = found.error.replace(str(path), "")
        assert re.search(rf"\b{word}\b", cause) and "damaged" not in cause, found.error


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
    assert (
        "holds itself" in scenario("copy_object", status=1, in_=path, out=tmp_path / "out.pt").err
    )


@pytest.mark.parametrize("kind", ["lists", "range"])
def test_object_that_unfolds_without_bound_meets_a_limit(tmp_path: Path, kind: str) -> None:
    path = save(doubled([]) if kind == "lists" else range(10**12), tmp_path / "in.pt")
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

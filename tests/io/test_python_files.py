"""Files that Python wrote go through C++, and Python reads what comes out."""

import argparse
import csv
import datetime
import json
import os
import shutil
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy
import pytest
import safetensors.torch
import torch
from files import (
    LEGACY,
    Tensors,
    assert_same,
    call,
    convert,
    inspect,
    load,
    save,
    scenario,
    weights,
)
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(ComplexHalf|torch.jit)")

SHARED_DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
    float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2"""
WIDE_COMPLEX = "complex128 complex32"
SUFFIXES = [".safetensors", ".pt"]
both_containers = pytest.mark.parametrize("container", [{}, LEGACY], ids=["zip", "legacy"])


def random_bits(dtypes: str) -> Tensors:
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name in dtypes.split():
        dtype = getattr(torch, name)
        high = 2 if dtype == torch.bool else 256
        data = torch.randint(high, (3, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator)
        tensors[name] = data.view(dtype)
    return tensors


class Tied(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.norm = nn.BatchNorm1d(32)
        self.head = nn.Linear(32, 256)
        self.head.weight = self.embed.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.embed(x)))


def reload(path: Path, status: int = 0, out: str = "out.pt", **args: str) -> str:
    """Loads `path` into a fresh Tied, and saves that beside it. Returns notes and errors."""
    result = scenario("reload", status, in_=path, out=path.with_name(out), **args)
    return result.out + result.err


@pytest.mark.parametrize("source", SUFFIXES)
@pytest.mark.parametrize("target", SUFFIXES)
def test_every_dtype_shape_and_name_survives(tmp_path: Path, source: str, target: str) -> None:
    tensors = random_bits(SHARED_DTYPES) | {
        "scalar": torch.tensor(-0.0),
        "empty": torch.empty(0),
        "empty inside": torch.empty(2, 0, 3, dtype=torch.int16),
        '重み/é 🙂 "\\\n\0': torch.ones(1, 1, 2),
        "": torch.zeros(1),
    }
    assert_same(convert(save(tensors, tmp_path / f"in{source}"), to=target), tensors)


def test_complex_dtypes_that_safetensors_lacks_are_stored_as_pairs(tmp_path: Path) -> None:
    tensors = random_bits(WIDE_COMPLEX)
    pairs = convert(save(tensors, tmp_path / "in.pt"), to=".safetensors")
    assert_same(pairs, {name: torch.view_as_real(t) for name, t in tensors.items()})
    assert_same(convert(tmp_path / "converted.safetensors"), tensors)


def test_every_dtype_is_read_from_the_legacy_format(tmp_path: Path) -> None:
    tensors = random_bits(f"{SHARED_DTYPES} {WIDE_COMPLEX}")
    assert_same(convert(save(tensors, tmp_path / "in.pt", **LEGACY)), tensors)


def test_metadata_is_kept(tmp_path: Path) -> None:
    metadata = {"format": "pt", "auteur": "Zoë\n", "": ""}
    convert(save(weights(), tmp_path / "in.safetensors", metadata=metadata), to=".safetensors")
    with safetensors.safe_open(tmp_path / "converted.safetensors", "pt") as file:
        assert metadata.items() <= file.metadata().items()


@pytest.mark.parametrize(("source", "target"), [(".safetensors", ".bin"), (".pt", ".ckpt")])
def test_format_is_told_by_content(tmp_path: Path, source: str, target: str) -> None:
    misnamed = tmp_path / ("x.pth" if source == ".safetensors" else "x.safetensors")
    save(weights(), tmp_path / f"in{source}").rename(misnamed)
    assert_same(convert(misnamed, to=target), weights())


def write_shards(folder: Path, stem: str, suffix: str) -> Path:
    folder.mkdir()
    weight_map = {name: f"{stem}-{i}{suffix}" for i, name in enumerate(weights())}
    for name, tensor in weights().items():
        save({name: tensor}, folder / weight_map[name])
    index = folder / f"{stem}{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 68}, "weight_map": weight_map}))
    return index


def test_torch_shards_are_read_through_their_index(tmp_path: Path) -> None:
    assert_same(convert(write_shards(tmp_path / "model", "pytorch_model", ".bin")), weights())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be"])
def test_index_saved_by_a_windows_editor_is_read(tmp_path: Path, encoding: str) -> None:
    index = write_shards(tmp_path / "model", "modèle🙂", ".safetensors")
    text = json.dumps(json.loads(index.read_text()), indent="\t", ensure_ascii=False)
    mark = "" if encoding == "utf-8-sig" else "\ufeff"
    index.write_text(f"{mark}\n{text}\n", encoding=encoding, newline="\r\n")
    assert_same(convert(index), weights())


def test_folder_of_links_into_a_hub_cache_is_read(tmp_path: Path) -> None:
    write_shards(tmp_path / "blobs", "model", ".safetensors")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../blobs/{number}")
    (snapshot / "config.json").write_text("{}")
    save(argparse.Namespace(lr=1), snapshot / "training_args.bin")
    assert_same(convert(snapshot), weights())


@both_containers
@pytest.mark.parametrize("protocol", [2, 4])
def test_parameters_and_views_keep_their_values(
    tmp_path: Path, container: dict[str, bool], protocol: int
) -> None:
    base = torch.randn(6, 8)
    wave = torch.randn(4, dtype=torch.complex64)
    marked = nn.Parameter(torch.randn(2))
    vars(marked)["no_decay"] = True
    tensors = nn.BatchNorm1d(3).state_dict(keep_vars=True) | OrderedDict(
        marked=marked,
        base=base,
        transposed=base.t(),
        window=base[1:5:2, 3:],
        element=base[2, 3],
        expanded=base[0].expand(3, 8),
        channels_last=torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        wave=wave,
        conjugate=wave.conj(),
        negative=wave.clone().conj().imag,
    )
    found = convert(save(tensors, tmp_path / "in.pt", pickle_protocol=protocol, **container))
    assert_same(found, tensors)
    assert list(found) == list(tensors)


@both_containers
def test_file_saved_on_a_gpu_opens_without_one(
    tmp_path: Path, container: dict[str, bool], monkeypatch: pytest.MonkeyPatch
) -> None:
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        path = save(weights(), tmp_path / "in.pt", **container)
    assert b"cuda:7" in path.read_bytes()
    assert_same(convert(path), weights())


def test_archive_zipped_again_with_compression_is_read(tmp_path: Path) -> None:
    tensors = weights() | {"large": torch.arange(2_000_000).remainder(7)[5:]}
    with (
        zipfile.ZipFile(save(tensors, tmp_path / "in.pt")) as old,
        zipfile.ZipFile(tmp_path / "again.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        new.writestr("in/", "")
        for name in sorted(old.namelist()):
            new.writestr(name, old.read(name))
    assert_same(convert(tmp_path / "again.pt"), tensors)


@both_containers
def test_lightning_checkpoint_gives_its_weights_and_notes_the_rest(
    tmp_path: Path, container: dict[str, bool]
) -> None:
    checkpoint = {
        "epoch": 3,
        "state_dict": OrderedDict(weights()),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []}],
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": {"best": numpy.float64(0.5)}},
        "hyper_parameters": argparse.Namespace(lr=0.1, root=Path("data"), tags={"a"}),
        "elapsed": datetime.timedelta(hours=1),
        "random": [numpy.arange(4), b"\xff", 2**80, torch.device("cpu"), torch.float16],
    }
    path = save(checkpoint, tmp_path / "last.ckpt", **container)
    notes = call("torchrig", "convert", path, tmp_path / "out.pt").err
    assert_same(load(tmp_path / "out.pt"), weights())
    assert "datetime.timedelta" in notes and "numpy" not in notes


@both_containers
def test_nothing_in_a_file_is_executed(tmp_path: Path, container: dict[str, bool]) -> None:
    marker = tmp_path / "marker"

    class CreatesFile:
        def __reduce__(self) -> Any:
            return open, (str(marker), "w")

    path = save(weights() | {"extra": CreatesFile()}, tmp_path / "in.pt", **container)
    assert_same(convert(path), weights())
    assert '"extra"' in scenario("copy_object", status=1, in_=path, out=tmp_path / "copy.pt").err
    assert not marker.exists()
    torch.load(path, weights_only=False)["extra"].close()
    assert marker.exists()


@pytest.mark.parametrize("form", ["zip", "legacy", "nested", "beside a tensor"])
def test_whole_pickled_model_is_told_to_save_its_state_dict(tmp_path: Path, form: str) -> None:
    model = nn.Sequential(nn.Linear(2, 2))
    value = {
        "nested": {"model": model, "epoch": 1},
        "beside a tensor": {"model": model, "best_loss": torch.tensor(0.5)},
    }.get(form, model)
    path = save(value, tmp_path / "in.pt", **(LEGACY if form == "legacy" else {}))
    message = reload(path, status=1)
    assert "whole pickled model" in message and "state_dict()" in message


@pytest.mark.parametrize("form", ["script", "trace", "lstm"])
def test_torchscript_archive_gives_its_state_dict(tmp_path: Path, form: str) -> None:
    model = nn.LSTM(3, 4, num_layers=2, bidirectional=True) if form == "lstm" else Tied().eval()
    module = torch.jit.trace(model, torch.arange(2)) if form == "trace" else torch.jit.script(model)
    module.save(str(tmp_path / "in.pt"))
    assert_same(convert(tmp_path / "in.pt"), model.state_dict())


def test_nested_values_are_copied_with_their_types(tmp_path: Path) -> None:
    plain = {
        "numbers": [0, -1, 255, 65536, -(2**63), 2**63 - 1, 0.1, -0.0, float("inf"), True, None],
        "nest": {1: ("é", (), [[]]), 2.5: {}},
    }
    path = save([plain, weights()], tmp_path / "in.pt")
    scenario("copy_object", in_=path, out=tmp_path / "out.pt")
    found, tensors = load(tmp_path / "out.pt")
    assert repr(found) == repr(plain)
    assert_same(tensors, weights())


def test_tie_is_stored_once_and_python_loads_it_tied(tmp_path: Path) -> None:
    state = Tied().state_dict()
    reload(save(state, tmp_path / "in.pt"))
    found = load(tmp_path / "out.pt")
    assert_same(found, state)
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()
    assert (tmp_path / "out.pt").stat().st_size < 1.5 * state["head.weight"].nbytes


def test_safetensors_load_model_reads_our_tied_file(tmp_path: Path) -> None:
    state, model = Tied().state_dict(), Tied()
    reload(save(state, tmp_path / "in.pt"), out="out.safetensors")
    assert len(load(tmp_path / "out.safetensors")) == len(state) - 1
    safetensors.torch.load_model(model, tmp_path / "out.safetensors")
    assert_same(model.state_dict(), state)


@pytest.mark.parametrize("absent", ["embed.weight", "head.weight", "norm.num_batches_tracked"])
def test_either_name_of_a_tie_and_the_batch_count_may_be_absent(
    tmp_path: Path, absent: str
) -> None:
    state = Tied().state_dict()
    rest = {name: tensor.clone() for name, tensor in state.items() if name != absent}
    reload(save(rest, tmp_path / "in.safetensors"))
    assert_same(load(tmp_path / "out.pt"), state)


def test_two_values_for_one_tie_are_an_error(tmp_path: Path) -> None:
    state = Tied().state_dict() | {"head.weight": torch.zeros(256, 32)}
    message = reload(save(state, tmp_path / "in.pt"), status=1)
    assert '"embed.weight" and "head.weight" have different values' in message


@pytest.mark.parametrize(
    ("entry", "prefix"),
    [("", "module."), ("model", "_orig_mod."), ("state_dict", "_orig_mod.module.")],
)
def test_lone_entry_and_wrapper_prefixes_are_removed(
    tmp_path: Path, entry: str, prefix: str
) -> None:
    state = Tied().state_dict()
    value = {prefix + name: tensor for name, tensor in state.items()}
    reload(save({entry: value, "loss": torch.ones(())} if entry else value, tmp_path / "in.pt"))
    assert_same(load(tmp_path / "out.pt"), state)


@pytest.mark.parametrize("names", [("model", "state_dict"), ("teacher", "student")])
def test_ambiguity_names_the_choices_and_a_key_settles_it(
    tmp_path: Path, names: tuple[str, str]
) -> None:
    checkpoint = {name: Tied().state_dict() for name in names}
    path = save(checkpoint, tmp_path / "in.pt")
    message = reload(path, status=1)
    assert "ambiguous" in message and ", ".join(names) in message
    reload(path, key=names[1])
    assert_same(load(tmp_path / "out.pt"), checkpoint[names[1]])


def test_one_error_lists_every_key_that_does_not_fit(tmp_path: Path) -> None:
    state = Tied().state_dict() | {"head.bias": torch.zeros(5)}
    state["norm.wieght"] = state.pop("norm.weight")
    message = reload(save(state, tmp_path / "in.pt"), status=1)
    assert '"head.bias" has shape [5], but the module\'s is [256]' in message
    assert '"norm.weight" is missing; the nearest is "norm.wieght"' in message
    assert '"norm.wieght" is unexpected' in message


def test_dtypes_convert_on_the_way_in(tmp_path: Path) -> None:
    state = Tied().bfloat16().state_dict()
    reload(save(state, tmp_path / "in.pt"))
    expected = {k: v.float() if v.is_floating_point() else v for k, v in state.items()}
    assert_same(load(tmp_path / "out.pt"), expected)


def test_csv_as_spreadsheets_save_it_trains_the_same_model(tmp_path: Path) -> None:
    rows = torch.randint(10, (20, 65), generator=torch.Generator().manual_seed(0)).tolist()
    header = [f"pixel {i}" for i in range(64)] + ["libellé"]

    def train(encoding: str, table: list[Any], **dialect: Any) -> Any:
        path = tmp_path / f"{encoding}.csv"
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, **dialect).writerows(table)
        call("digits", "--epochs", 1, "--data", path, "--out", tmp_path / encoding)
        return load(tmp_path / encoding / "model.safetensors")

    plain = train("ascii", rows, lineterminator="\n")
    assert_same(train("utf-8-sig", rows, delimiter=";", quoting=csv.QUOTE_ALL), plain)
    assert_same(train("utf-16", [header, *rows], delimiter="\t"), plain)
    assert_same(train("cp1252", [["Digits"], [], header, *rows, [""] * 65]), plain)


def test_zip_past_4_gib_is_read_and_written(tmp_path: Path) -> None:
    size = 2**32 + 4096
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if shutil.disk_usage(tmp_path).free < 3 * size or memory < 3 * size:
        pytest.skip("needs 12 GiB of disk and of memory")
    source, target = tmp_path / "in.pt", tmp_path / "out.pt"
    # Pages that NumPy zeroed take no memory until they are written.
    large = torch.from_numpy(numpy.zeros(size // 8, numpy.int64))
    large[:: 2**22] = torch.arange(1, 130)
    try:
        save({"large": large, **weights()}, source)
        assert inspect(source)["total_bytes"] == size + sum(t.nbytes for t in weights().values())
        call("torchrig", "convert", source, target)
        source.unlink()
        found = torch.load(target, weights_only=True, mmap=True)
        assert torch.equal(found.pop("large"), large)
        assert_same(found, weights())
    finally:
        source.unlink(missing_ok=True)
        target.unlink(missing_ok=True)

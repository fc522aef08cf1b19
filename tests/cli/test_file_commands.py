"""torchrig inspect, convert, diff and pack."""

import json
from pathlib import Path
from typing import Any

import pytest
import torch
from files import (
    Tensors,
    assert_same,
    call,
    convert,
    inspect,
    load,
    read_header,
    save,
    scenario,
    weights,
)
from huggingface_hub import split_torch_state_dict_into_shards

UNPRINTABLE = "a\x1b[2J\n\r\x7f\x9b\u202eé"


def tied_weights() -> Tensors:
    tensors = weights()
    return tensors | {"head.weight": tensors["fc.weight"]}


def diff(folder: Path, a: Any, b: Any, *options: str, status: int) -> str:
    files = save(a, folder / "a.pt"), save(b, folder / "b.safetensors")
    return call("torchrig", "diff", *files, *options, status=status).out


def pack(folder: Path, tensors: Any, *options: object) -> Path:
    path = folder / "pack.safetensors"
    call("torchrig", "pack", save(tensors, folder / "in.pt"), path, *options)
    return path


def plan(folder: Path, groups: Any, version: int = 1) -> Path:
    path = folder / "plan.json"
    path.write_text(json.dumps({"format": "torchrig.plan", "version": version, "groups": groups}))
    return path


def test_inspect_lists_shapes_ties_and_totals(tmp_path: Path) -> None:
    text = call("torchrig", "inspect", save(tied_weights(), tmp_path / "in.pt")).out
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "fc.weight float32 [3, 4]",
        "fc.bias float32 [3]",
        "steps int64 []",
        "head.weight float32 [3, 4] tied to fc.weight",
        f"torch.save: 4 tensors, {12 + 3 + 1} elements, {15 * 4 + 8} B",
    ]


def test_inspect_json_counts_a_tie_once(tmp_path: Path) -> None:
    report = inspect(save(tied_weights(), tmp_path / "in.pt"))
    assert report["tensors"] == [
        {
            "name": name,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "bytes": tensor.nbytes,
            "tied_to": "fc.weight" if name == "head.weight" else None,
        }
        for name, tensor in tied_weights().items()
    ]
    assert report["total_elements"] == sum(t.numel() for t in weights().values())
    assert report["total_bytes"] == sum(t.nbytes for t in weights().values())


def test_inspect_does_not_read_the_data(tmp_path: Path) -> None:
    size = 2**40
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    path = tmp_path / "sparse.safetensors"
    try:
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(8 + len(header) + size)
        assert inspect(path)["total_bytes"] == size
    finally:
        path.unlink()


def test_inspect_lists_the_checkpoints_of_a_run(tmp_path: Path) -> None:
    scenario("job", dir=tmp_path / "run", width=4, keep=2, stop_after=3)
    text = call("torchrig", "inspect", tmp_path / "run").out
    assert [number for number in (1, 2, 3) if f"checkpoint-{number:06}" in text] == [2, 3]


def test_control_characters_from_a_file_are_printed_escaped(tmp_path: Path) -> None:
    metadata = {UNPRINTABLE: UNPRINTABLE}
    path = save({UNPRINTABLE: torch.ones(1)}, tmp_path / "in.safetensors", metadata=metadata)
    for text in [
        call("torchrig", "inspect", path).out,
        call("torchrig", "diff", path, save({}, tmp_path / "none.pt"), status=1).out,
        call("torchrig", "convert", path, tmp_path / "x.pt", "--key", "k", status=2).err,
    ]:
        assert r"a\x1b[2J\n\x0d\x7f\xc2\x9b\xe2\x80\xaeé" in text
        assert text.replace("\n", "").isprintable()
    report = inspect(path)
    assert (report["tensors"][0]["name"], report["metadata"]) == (UNPRINTABLE, metadata)


def test_convert_key_picks_a_nested_entry(tmp_path: Path) -> None:
    checkpoint = {"model": {"w": torch.ones(1)}, "ema": {"net": weights(), "net2": weights()}}
    path = save(checkpoint, tmp_path / "in.pt")
    assert_same(convert(path, "--key", "ema.net", to=".safetensors"), weights())
    message = call("torchrig", "convert", path, tmp_path / "x.pt", "--key", "net", status=2).err
    assert '"ema", "model"' in message


def test_convert_may_replace_its_own_input(tmp_path: Path) -> None:
    path = save({"state_dict": weights()}, tmp_path / "in.pt")
    call("torchrig", "convert", path, path)
    assert_same(load(path), weights())


@pytest.mark.parametrize(("out", "cause"), [("x.onnx", "extension"), ("in.pt/x.pt", "Not a dir")])
def test_convert_names_an_output_that_it_cannot_write(tmp_path: Path, out: str, cause: str) -> None:
    path = save(weights(), tmp_path / "in.pt")
    message = call("torchrig", "convert", path, tmp_path / out, status=2).err
    assert out in message and cause in message
    assert list(tmp_path.iterdir()) == [path]


def test_convert_writes_pth_tar_as_torch_save_does(tmp_path: Path) -> None:
    assert_same(convert(save(weights(), tmp_path / "in.safetensors"), to=".pth.tar"), weights())


def test_convert_dtype_casts_only_floating_tensors_and_keeps_ties(tmp_path: Path) -> None:
    tensors = tied_weights() | {
        "double": torch.tensor([0.1, -torch.inf], dtype=torch.float64),
        "mask": torch.tensor([True, False]),
        "wave": torch.tensor([1 + 2j]),
    }
    found = convert(save(tensors, tmp_path / "in.pt"), "--dtype", "bfloat16")
    assert_same(
        found, {k: v.bfloat16() if v.is_floating_point() else v for k, v in tensors.items()}
    )
    assert found["head.weight"].data_ptr() == found["fc.weight"].data_ptr()


@pytest.mark.parametrize(
    ("dtype", "words"), [("float16", ['"big"', "too large"]), ("int8", ["int8"])]
)
def test_convert_refuses_a_cast_that_would_ruin_values(
    tmp_path: Path, dtype: str, words: list[str]
) -> None:
    path = save(weights() | {"big": torch.tensor([1.0, 70000.0])}, tmp_path / "in.pt")
    message = call("torchrig", "convert", path, tmp_path / "x.pt", "--dtype", dtype, status=2).err
    assert all(word in message for word in words), message
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_convert_shards_as_hugging_face_does_and_removes_earlier_shards(
    tmp_path: Path, name: str
) -> None:
    tensors = {f"layer{i}": torch.full((1000,), float(i)) for i in range(5)}
    source, folder = save(tensors, tmp_path / "in.pt"), tmp_path / "model"
    folder.mkdir()
    for size in ["5KB", "10KB"]:
        call("torchrig", "convert", source, folder / name, "--max-shard-size", size)
    expected = split_torch_state_dict_into_shards(
        tensors, filename_pattern=name.replace(".", "{suffix}."), max_shard_size="10KB"
    )
    index = folder / f"{name}.index.json"
    assert json.loads(index.read_text()) == {
        "metadata": {"total_size": 5 * 4000},
        "weight_map": expected.tensor_to_filename,
    }
    assert {path.name for path in folder.iterdir()} == {index.name, *expected.filename_to_tensors}
    for shard, names in expected.filename_to_tensors.items():
        assert_same(load(folder / shard), {key: tensors[key] for key in names})


def test_diff_finds_equal_weights_across_formats_and_nesting(tmp_path: Path) -> None:
    tensors = weights() | {"odd": torch.tensor([torch.nan, torch.inf]), "empty": torch.ones(0)}
    assert "all 5 tensors" in diff(tmp_path, {"ema": tensors}, tensors, "--key", "ema", status=0)


def test_diff_lists_each_kind_of_difference(tmp_path: Path) -> None:
    one, large = torch.ones(2), torch.tensor(2**60)
    a = {"value": one, "shape": one, "dtype": one, "nan": one, "large": large, "first": one}
    b = {"value": one + 0.25, "shape": torch.ones(1, 2), "dtype": one.half()}
    b |= {"nan": one * torch.nan, "large": large + 1, "second": one}
    assert diff(tmp_path, a, b, status=1).splitlines() == [
        "value: values differ by up to 0.25",
        "shape: float32 [2] against float32 [1, 2]",
        "dtype: float32 [2] against float16 [2]",
        "nan: values differ by up to inf",
        "large: values differ by up to 1",
        f"first: only in {tmp_path / 'a.pt'}",
        f"second: only in {tmp_path / 'b.safetensors'}",
        "tensors that differ: 7",
    ]


@pytest.mark.parametrize(("tolerance", "status"), [("0.25", 0), ("0.24", 1), ("-1", 2), ("nan", 2)])
def test_diff_tolerance_is_the_largest_gap_that_is_equal(
    tmp_path: Path, tolerance: str, status: int
) -> None:
    a, b = torch.ones(300_000), torch.ones(300_000, dtype=torch.bfloat16)
    b[-1] += 0.25
    diff(tmp_path, {"w": a}, {"w": b}, f"--tolerance={tolerance}", status=status)


def test_diff_exits_with_2_on_a_missing_file(tmp_path: Path) -> None:
    path = save(weights(), tmp_path / "a.pt")
    assert "b.pt" in call("torchrig", "diff", path, tmp_path / "b.pt", status=2).err


def test_pack_is_safetensors_with_aligned_groups_and_converts_back(tmp_path: Path) -> None:
    tensors = tied_weights() | {"x.wide": torch.randn(999, 3).half().t(), "y.none": torch.ones(0)}
    path = pack(tmp_path, tensors)
    header, start = read_header(path)
    groups = load(path)
    assert len(groups) > 1
    assert all((start + header[name]["data_offsets"][0]) % 4096 == 0 for name in groups)
    found = convert(path)
    assert_same(found, tensors)
    assert found["head.weight"].data_ptr() == found["fc.weight"].data_ptr()


@pytest.mark.parametrize("place", ["data", "list"])
def test_flipped_bit_in_a_pack_is_detected(tmp_path: Path, place: str) -> None:
    path = pack(tmp_path, weights())
    content = bytearray(path.read_bytes())
    content[read_header(path)[1] + 5 if place == "data" else content.index(b"fc.bias")] ^= 1
    path.write_bytes(content)
    message = call("torchrig", "convert", path, tmp_path / "out.pt", status=2).err
    assert str(path) in message and "checksum" in message


def test_plan_gives_the_order_and_the_groups_of_a_pack(tmp_path: Path) -> None:
    tensors = tied_weights()
    path = pack(tmp_path, tensors, "--plan", plan(tmp_path, [["steps", "head.weight"]]))
    first, rest = (group.numpy().tobytes() for _, group in sorted(load(path).items()))
    assert first.startswith(tensors["steps"].numpy().tobytes())
    assert tensors["head.weight"].numpy().tobytes() in first
    assert rest.startswith(tensors["fc.bias"].numpy().tobytes())
    assert_same(convert(path), tensors)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plan_saved_by_a_windows_editor_is_read(tmp_path: Path, encoding: str) -> None:
    path = plan(tmp_path, [["steps"]])
    path.write_text(path.read_text(), encoding=encoding)
    _, first = min(load(pack(tmp_path, weights(), "--plan", path)).items())
    assert first.numpy().tobytes().startswith(weights()["steps"].numpy().tobytes())


@pytest.mark.parametrize(
    ("groups", "version", "cause"),
    [([["other"]], 1, '"other"'), ([], 2, "newer"), ("steps", 1, "not a plan")],
)
def test_unfit_plan_is_refused(tmp_path: Path, groups: Any, version: int, cause: str) -> None:
    files = save(weights(), tmp_path / "in.pt"), tmp_path / "out.safetensors"
    result = call("torchrig", "pack", *files, "--plan", plan(tmp_path, groups, version), status=2)
    assert cause in result.err
    assert not files[1].exists()

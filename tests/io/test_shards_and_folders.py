"""Models as Python's libraries lay them out: in shards, in folders, and under wrappers' names."""

import argparse
import json
import pickle
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from files import Tensors, case, load, load_cases, save, weights
from processes import finish_all, start_ranks
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Rows and columns do not divide evenly, and rank 1 has nothing of "single".
SAVE_SHARDED = """
import sys, torch
from torch.distributed import checkpoint, device_mesh, tensor
torch.distributed.init_process_group("gloo")
mesh = device_mesh.init_device_mesh("cpu", (2,))
places = {"columns": tensor.Shard(1), "copied": tensor.Replicate()}
model = {
    name: tensor.distribute_tensor(whole, mesh, [places.get(name, tensor.Shard(0))])
    for name, whole in torch.load(sys.argv[1]).items()
}
checkpoint.save({"model": model, "step": 3}, checkpoint_id=sys.argv[2])
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def write_shards(folder: Path, pattern: str, index: str) -> list[Path]:
    folder.mkdir()
    names = {name: pattern.format(f"{i:05}-of-00003") for i, name in enumerate(weights(), 1)}
    (folder / index).write_text(json.dumps({"weight_map": names}))
    return [save({name: weights()[name]}, folder / shard) for name, shard in names.items()]


def test_lone_shard_is_said_to_be_one_and_shards_load_in_turn(tmp_path: Path) -> None:
    shards = write_shards(tmp_path / "a", "model-{}.safetensors", "model.safetensors.index.json")
    pickled = write_shards(tmp_path / "b", "pytorch_model-{}.bin", "pytorch_model.bin.index.json")
    *alone, strict, in_turn, whole = load_cases(
        shards[1],
        pickled[1],
        case(shards[1], like=weights()),
        case(*shards, like=weights(), strict=False),
        tmp_path / "a",
    )
    for found in alone:
        found.assert_is({"fc.bias": weights()["fc.bias"]})
        assert "one shard of 3" in "".join(found.notes)
    assert "one shard of 3" in strict.error
    in_turn.assert_is(weights())
    whole.assert_is(weights())
    assert whole.notes == []


def test_index_of_a_variant_is_found_in_its_folder(tmp_path: Path) -> None:
    layouts = {
        "model.safetensors.index.fp16.json": "model.fp16-{}.safetensors",
        "pytorch_model.bin.index.fp16.json": "pytorch_model.fp16-{}.bin",
        "unet.safetensors.index.fp16.json": "unet-{}.fp16.safetensors",
    }
    indexes = [tmp_path / str(i) / index for i, index in enumerate(layouts)]
    for index in indexes:
        write_shards(index.parent, layouts[index.name], index.name)
    for found in load_cases(*indexes, *(index.parent for index in indexes)):
        found.assert_is(weights())


def test_a_whole_file_comes_before_an_index_of_its_name(tmp_path: Path) -> None:
    folders = [tmp_path / "stale", tmp_path / "variant"]
    for folder, index in zip(folders, ["index.json", "index.fp16.json"], strict=True):
        write_shards(folder, "net-{}.safetensors", f"net.safetensors.{index}")
        save({"newer": torch.ones(1)}, folder / "net.safetensors")
    for found in load_cases(*folders):
        found.assert_is({"newer": torch.ones(1)})


def test_trainer_files_are_not_taken_for_a_folders_weights(tmp_path: Path) -> None:
    for folder in tmp_path / "with", tmp_path / "without":
        folder.mkdir()
        save(argparse.Namespace(lr=0.1), folder / "training_args.bin")
        for name in ["optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth"]:
            save({"state": torch.ones(1)}, folder / name)
    save(weights(), tmp_path / "with" / "adapter_model.bin")
    found, none = load_cases(tmp_path / "with", tmp_path / "without")
    found.assert_is(weights())
    assert "no file of weights" in none.error


def test_tie_that_save_model_records_gives_every_name(tmp_path: Path) -> None:
    model = nn.ModuleDict(dict.fromkeys("abc", nn.Embedding(7, 4)))
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_model(model, str(path), {"format": "pt", "author": "nobody"})
    assert list(load(path)) == ["a.weight"]
    read, untied = load_cases(path, case(path, like=model.state_dict()))
    read.assert_is(model.state_dict())
    assert len({tensor.data_ptr() for tensor in read.tensors.values()}) == 1
    assert 'by its metadata, "b.weight" is "a.weight"' in "".join(read.notes)
    untied.assert_is(model.state_dict())


def test_vector_of_one_loads_into_a_scalar_as_in_python(tmp_path: Path) -> None:
    model = nn.Module()
    model.register_buffer("steps", torch.tensor(0))
    model.load_state_dict({"steps": torch.tensor([7])})
    one, two = load_cases(
        case(save({"steps": torch.tensor([7])}, tmp_path / "1.pt"), like=model.state_dict()),
        case(save({"steps": torch.tensor([7, 8])}, tmp_path / "2.pt"), like=model.state_dict()),
    )
    one.assert_is(model.state_dict())
    assert '"steps" has shape [2]' in two.error


def test_orig_mod_of_a_compiled_submodule_is_removed_unless_the_module_has_it(
    tmp_path: Path,
) -> None:
    compiled = {name.replace("fc.", "fc._orig_mod."): t for name, t in weights().items()}
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in compiled.items()}
    path = save(compiled, tmp_path / "in.pt")
    plain, twice, same = load_cases(
        case(path, like=weights()),
        case(save(wrapped, tmp_path / "wrapped.pt"), like=weights()),
        case(path, like=compiled),
    )
    plain.assert_is(weights())
    twice.assert_is(weights())
    same.assert_is(compiled)


def python_reads(folder: Path) -> dict[str, Tensors]:
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return load(folder.with_suffix(".pt"))


def test_distributed_checkpoint_has_the_sections_of_a_nested_dict(tmp_path: Path) -> None:
    folder = tmp_path / "dcp"
    model = weights() | {"half": torch.randn(2, 3).bfloat16().t(), "empty": torch.ones(0, 2)}
    optimizer = {"state": {"fc.bias": {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    state = {"model": model, "optimizer": optimizer, "step": 3}
    checkpoint.save(state, checkpoint_id=folder, no_dist=True)
    expected = python_reads(folder)["model"]
    read, loaded, moments = load_cases(
        folder, case(folder, like=model), case(folder, key="optimizer")
    )
    read.assert_is(expected)
    loaded.assert_is(expected)
    moments.assert_is({"state.fc.bias.exp_avg": torch.ones(3)})


def test_distributed_checkpoint_may_have_a_large_jobs_metadata_and_arrays(tmp_path: Path) -> None:
    checkpoint.save(
        weights() | {"mean": torch.ones(2).numpy()}, checkpoint_id=tmp_path, no_dist=True
    )
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.padding = list(range(100_000, 3_200_000))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    load_cases(tmp_path)[0].assert_is(weights() | {"mean": torch.ones(2)})


def test_shards_that_two_ranks_wrote_are_joined_and_a_missing_one_is_named(tmp_path: Path) -> None:
    folder = tmp_path / "dcp"
    shapes = {"fc.rows": (5, 3), "columns": (2, 7, 3), "copied": (4,), "single": (1, 2)}
    model = {name: torch.randn(shape) for name, shape in shapes.items()}
    command = [sys.executable, "-c", SAVE_SHARDED, save(model, tmp_path / "in.pt"), folder]
    with start_ranks(2, command, {"GLOO_SOCKET_IFNAME": "lo"}) as ranks:
        finish_all(ranks)
    expected = python_reads(folder)["model"]
    for found in load_cases(folder, case(folder, like=model)):
        found.assert_is(expected)
    (folder / "__1_0.distcp").unlink()
    assert "__1_0.distcp" in load_cases(folder)[0].error

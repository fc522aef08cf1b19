"""Reads a checkpoint of any version as docs/checkpoints.md describes it, with no C++."""

import json

import torch
from files import bits
from safetensors.torch import load_file


def read_json(checkpoint, stem):
    return json.loads((checkpoint / f"{stem}.json").read_text())


def read_tensors(checkpoint, stem):
    names = {f"{stem}.safetensors"}
    if (checkpoint / f"{stem}.safetensors.index.json").exists():
        names = set(read_json(checkpoint, f"{stem}.safetensors.index")["weight_map"].values())
    return {key: tensor for name in names for key, tensor in load_file(checkpoint / name).items()}


def decode(value, tensors, of_ranks=()):
    """Each tensor becomes its bits, so that == compares values exactly."""
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return bits(tensors[value["$tensor"]])
    if "$shards" in value:
        ranks = value.get("ranks", range(len(of_ranks)))
        elements = torch.cat([of_ranks[rank][value["$shards"]] for rank in ranks])
        return bits(elements.as_strided(value["shape"], value["strides"]))
    return {key: decode(item, tensors, of_ranks) for key, item in value.items()}


def read_shares(checkpoint, stem):
    listed = read_json(checkpoint, f"{stem}.shares")
    files = [load_file(checkpoint / name) for name in listed["files"]]

    def join(name, shape=None, strides=None):
        if shape is None:
            return files[0][name]
        return torch.cat([file[name] for file in files]).as_strided(shape, strides)

    return {entry["name"]: join(**entry) for entry in listed["tensors"]}


def read_module(checkpoint, name):
    read = read_shares if (checkpoint / f"{name}.shares.json").exists() else read_tensors
    return {key: bits(tensor) for key, tensor in read(checkpoint, name).items()}


def read_version_1(checkpoint):
    state, tensors = read_json(checkpoint, "state"), read_tensors(checkpoint, "state")
    parts = decode(state["parts"], tensors) | {"model": read_module(checkpoint, "model")}
    del parts["loader"]
    ranks = [decode(own, tensors) for own in state["ranks"]]
    for own in ranks:
        own["parts"] = own.pop("loaders")
    return parts, ranks


def read_checkpoint(checkpoint):
    """The common parts by name, and each rank's generators, values and own parts."""
    manifest = read_json(checkpoint, "manifest")
    if manifest["version"] == 1:
        return read_version_1(checkpoint)
    stems = [f"rank-{rank}" for rank in range(manifest["ranks"])]
    of_ranks = [read_tensors(checkpoint, stem) for stem in stems]
    state = read_json(checkpoint, "state")
    parts = decode(state["parts"], read_tensors(checkpoint, "state"), of_ranks)
    for name, kind in manifest["parts"].items():
        if kind in ("model", "ema"):
            parts[name] = read_module(checkpoint, name)
    ranks = [
        {
            key: decode(read_json(checkpoint, stem)[key], own)
            for key in ("random", "values", "parts")
        }
        for stem, own in zip(stems, of_ranks, strict=True)
    ]
    return parts, ranks

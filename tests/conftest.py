"""Runs the built programs, which ./dev puts on the PATH."""

import importlib
import os
import re

import pytest
import torch

# PyTorch 2.16 has taken TorchScript's names out of torch.jit, but keeps their code. The files that
# earlier versions wrote must still be served, so the tests go on making such files.
for module, names in {
    "_script": ["script"],
    "_trace": ["trace"],
    "_freeze": ["freeze"],
    "_serialization": ["load"],
    "_async": ["fork", "wait"],
}.items():
    for name in names:
        if not hasattr(torch.jit, name):
            setattr(torch.jit, name, getattr(importlib.import_module(f"torch.jit.{module}"), name))

LAUNCHER_VARIABLES = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_|SLURM_|OMPI_|PMIX?_|MPI_LOCAL|TORCHELASTIC_"
    r"|TORCHRIG_(DEBUG|TRANSPORT|TIMEOUT|TEST_DEVICE)"
)


@pytest.fixture(autouse=True, scope="session")
def outside_any_job():
    for name in filter(LAUNCHER_VARIABLES.match, list(os.environ)):
        del os.environ[name]

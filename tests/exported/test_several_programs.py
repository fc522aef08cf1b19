"""Files from package_pt2, and folders, which have a copy of the weights for each program."""

import pytest
import torch
from files import assert_same, convert
from programs import assert_like_python, call, do, in_python, rows, run
from torch import nn
from torch.export.pt2_archive._package import package_pt2


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(4, 4)
        self.decoder.bias = self.encoder.bias

    def encode(self, x):
        return self.encoder(x)

    def decode(self, x):
        return self.decoder(x).tanh()


def program_of(method):
    coder = Coder()
    coder.forward = getattr(coder, method)
    return torch.export.export(coder, (rows(3),))


@pytest.fixture(params=["package", "folder"])
def path(request, tmp_path):
    if request.param == "package":
        programs = {name: program_of(name) for name in ("encode", "decode")}
        return package_pt2(str(tmp_path / "coder.pt2"), exported_programs=programs)
    (folder := tmp_path / "coder").mkdir()
    # As transformers does, from the submodule, whose names are shorter.
    torch.export.save(torch.export.export(Coder().encoder, (rows(3),)), folder / "encode.pt2")
    torch.export.save(program_of("decode"), folder / "decode.pt2")
    return folder


ENCODE, DECODE = (call(rows(3), method=name) for name in ("encode", "decode"))


def test_equal_weights_are_held_once_and_trained_as_one_only_on_request(path):
    described, unnamed, trained = run(path, do("describe"), call(rows(3)), ENCODE).steps
    assert described["state_dict"] == list(Coder().state_dict())
    assert described["ties"] == [["encoder.bias", "decoder.bias"]]
    assert "has no forward(), but the methods decode, encode" in unnamed["error"]
    assert "equal_weights_are_one" in trained["error"]
    assert_like_python(Coder(), path, ENCODE | {"infer": True}, DECODE | {"infer": True})
    assert_like_python(Coder(), path, ENCODE, do("sgd"), DECODE, equal_weights_are_one=True)


def test_all_programs_are_saved_with_the_new_weights(path, tmp_path):
    coder, saved = Coder(), tmp_path / "saved.pt2"
    steps = [ENCODE, do("sgd"), do("save_program", saved)]
    run(path, *steps, equal_weights_are_one=True)
    for step in steps:
        in_python(coder, step)
    assert_like_python(coder, saved, ENCODE, DECODE, equal_weights_are_one=True)
    assert_same(convert(saved), coder.state_dict())


def test_a_pool_takes_the_weights_once(path):
    output = run(path, do("pool", 4096), DECODE, load_weights=False).steps[1]["output"]
    assert torch.equal(output, Coder().decode(rows(3)))


def test_programs_whose_weights_differ_are_loaded_alone(tmp_path):
    nets = {"online": nn.Linear(4, 3), "target": nn.Linear(4, 3)}
    programs = {name: torch.export.export(net, (rows(3),)) for name, net in nets.items()}
    package_pt2(str(path := tmp_path / "both.pt2"), exported_programs=programs)
    assert "different values for" in (error := run(path).load_error) and "::program" in error
    assert_like_python(nets["target"], path, call(rows(3)), program="target")


def test_a_program_for_each_mode_keeps_its_own(tmp_path):
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    programs = {
        mode: torch.export.export(getattr(net, mode)(), (rows(3),)) for mode in ("eval", "train")
    }
    package_pt2(str(path := tmp_path / "modes.pt2"), exported_programs=programs)
    steps = [call(rows(3), method=mode, infer=True) for mode in programs]
    for mode, found in zip(programs, run(path, *steps).steps, strict=True):
        right = in_python(getattr(net, mode)(), call(rows(3), infer=True))
        assert torch.equal(found["output"], right["output"])

"""The examples with several methods or a backward of their own, against Python's loops."""

import runpy
import sys
from pathlib import Path

import torch
from files import call
from processes import torchrig_run
from published import import_without_torchvision

transformers = import_without_torchvision("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(monkeypatch, name, *args):
    """Its globals. A model that it builds first has the weights of seed 1."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    torch.manual_seed(1)
    found = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    torch.manual_seed(1)
    return found


def assert_saved_as(path, model):
    saved = dict(torch.export.load(path).state_dict)
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=1e-3, atol=1e-4)


def test_an_actor_critic_learns_on_two_ranks_what_python_does_on_one(tmp_path, monkeypatch):
    first, last = tmp_path / "agent.pt2", tmp_path / "trained.pt2"
    agent = run_script(monkeypatch, "actor_critic.py", first)["Agent"]()
    lines = call(*torchrig_run(2, ["actor_critic", first, last, "--steps=40"])).out.splitlines()
    assert float(lines[-1].split()[-1]) > float(lines[0].split()[-1]) / 2
    adam = torch.optim.Adam(agent.parameters(), 0.01)
    torch.manual_seed(0)
    for _ in range(40):
        position = torch.randn(240, 2)
        jump = agent.act(position, torch.randn(240, 2)).detach()
        advantage = -(position + jump).square().sum(1) - agent.value(position)
        adam.zero_grad()
        (advantage.square() - agent.log_prob(position, jump) * advantage.detach()).mean().backward()
        adam.step()
    assert_saved_as(last, agent)


def test_a_vq_vae_trains_its_encoder_and_its_codebook_as_in_python(tmp_path, monkeypatch):
    def waves(count):
        return (torch.rand(count, 1) * 6.28 + torch.arange(16) * 0.4).sin()

    first, last = tmp_path / "model.pt2", tmp_path / "trained.pt2"
    model = run_script(monkeypatch, "vq_vae.py", first)["VqVae"]()
    printed = float(call("vq_vae", first, last, "--steps=10").out.split()[-1])
    adam = torch.optim.Adam(model.parameters(), 0.003)
    torch.manual_seed(0)
    held_out = waves(256)
    for _ in range(10):
        losses = model(waves(64))
        adam.zero_grad()
        (losses["error"] + 0.25 * losses["commitment"]).backward()
        adam.step()
    assert_saved_as(last, model)
    assert abs(printed - model.eval()(held_out)["error"].item()) < 1e-4


def test_t5_decodes_with_a_cache_what_transformers_generates(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    # Large weights, or it would only repeat its first token.
    config = transformers.T5Config(
        vocab_size=99, decoder_start_token_id=0, initializer_factor=5.0, **sizes
    )
    (t5 := transformers.T5ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    run_script(monkeypatch, "translate.py", tmp_path, path := tmp_path / "t5.pt2")
    tokens = [5, 17, 40, 8, 1]
    printed = call("translate", path, *tokens, "--most=12").out
    right = t5.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)[0, 1:].tolist()
    assert list(map(int, printed.split())) == right and len(set(right)) > 2
    assert len(torch.export.load(path).state_dict) == len(t5.state_dict())

"""The example that trains an adapter, and serves it beside its base."""

import json
import re
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from files import call
from processes import Process, wait_until


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "largest.pt2"
    call(sys.executable, Path(__file__).parents[2] / "examples" / "train_and_serve.py", path)
    return path


def test_the_variant_learns_while_requests_are_answered_and_its_base_stays(tmp_path, program):
    with Process(["train_and_serve", program, tmp_path, "--port", 0]) as example:
        [(url, body)] = example.wait_for(r"curl (\S+) -d '(.*)'")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scores_of(model):
            with opener.open(url.replace("smallest", model), body.encode(), 60) as response:
                return json.load(response)["outputs"][0]["data"]

        def is_sure():
            scores = scores_of("smallest")
            return scores[3] > 4 + max(scores[:3] + scores[4:])

        assert wait_until(is_sure, "an adapter that has learnt")
        x = torch.tensor([json.loads(body)["inputs"][0]["data"]] * 2).float()
        expected = torch.export.load(program).module()(x)[0]
        torch.testing.assert_close(torch.tensor(scores_of("largest")), expected, rtol=0, atol=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older LibTorch may not tell of writes")
def test_the_learner_takes_no_room_for_a_base_of_its_own(tmp_path, program):
    script = ["train_and_serve", program, tmp_path, "--port", 0, "--steps", 100]
    in_use, of_base = re.search(r"has (\d+) bytes.* takes (\d+)", call(*script).out).groups()
    assert int(in_use) == int(of_base)

"""The example that trains, and serves its latest weights."""

import json
import urllib.request

from processes import Process, wait_until


def test_the_served_weights_learn_while_requests_are_answered():
    with Process(["train_and_serve", "--port", 0]) as example:
        [(url, body)] = example.wait_for(r"curl (\S+) -d '(.*)'")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def is_sure():
            with opener.open(url, body.encode(), 60) as response:
                scores = json.load(response)["outputs"][0]["data"]
            return scores[3] > 4 + max(scores[:3] + scores[4:])

        assert wait_until(is_sure, "weights that have learnt")

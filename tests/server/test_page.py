"""GET / in a headless Firefox, which is driven by WebDriver BiDi."""

import asyncio
import base64
import contextlib
import itertools
import json
import re
import shutil
import socket

import aiohttp
import pytest
import torch
from processes import PATIENCE, Process, run, wait_until
from serving import Lambda, Served, assert_gives, body_of, mlp, output_in, put
from torch import nn

pytestmark = pytest.mark.skipif(not shutil.which("firefox"), reason="needs Firefox")

MARKUP = "<img src=x onerror=document.title='run'> &amp; \"$(exit 1)\""
BROKEN = "<b>broken"
TOKEN = "s3cret:with-a-colon"

READ_MODELS = """
const heads = [...document.querySelectorAll('thead th')].map(cell => cell.innerText);
return [...document.querySelectorAll('tbody')].map(body => ({
  ...Object.fromEntries([...body.rows[0].cells].map((cell, i) => [heads[i], cell.innerText])),
  text: body.rows[1].innerText,
  commands: [...body.querySelectorAll('.command')].map(each => each.innerText),
}));
"""


class Tab:
    """It notes each address that it asks for, and each time that it is asked for a password."""

    def __init__(self, wait, connection):
        self._wait, self._connection, self._ids = wait, connection, itertools.count()
        self.command("session.new", capabilities={})
        self.command(
            "session.subscribe", events=["network.beforeRequestSent", "network.authRequired"]
        )
        self.command("network.addIntercept", phases=["authRequired"])
        self._context = self.command("browsingContext.create", type="tab")["context"]

    def _send(self, method, parameters):
        message = {"id": next(self._ids), "method": method, "params": parameters}
        self._wait(self._connection.send_json(message))
        return message["id"]

    def _note(self, event, about):
        if event == "network.beforeRequestSent" and about["context"] == self._context:
            self.addresses.append(about["request"]["url"])
        elif event == "network.authRequired":
            self.challenges += 1
            reply = {"request": about["request"]["request"], "action": "cancel"}
            if self._passwords:
                login = {"type": "password", "username": "any", "password": self._passwords.pop(0)}
                reply |= {"action": "provideCredentials", "credentials": login}
            self._send("network.continueWithAuth", reply)

    def command(self, method, **parameters):
        sent = self._send(method, parameters)
        while True:
            message = self._wait(self._connection.receive_json(timeout=PATIENCE))
            assert message["type"] != "error", message
            if message["type"] == "event":
                self._note(message["method"], message["params"])
            elif message["id"] == sent:
                return message["result"]

    def open(self, server, passwords=()):
        """It gives the passwords in turn, and then cancels."""
        self.addresses, self.challenges, self._passwords = [], 0, list(passwords)
        address = f"http://127.0.0.1:{server.port}/"
        self.command(
            "browsingContext.navigate", context=self._context, url=address, wait="complete"
        )
        return address

    def evaluate(self, script):
        result = self.command(
            "script.evaluate",
            expression=f"(async () => {{ {script} }})().then(JSON.stringify)",
            target={"context": self._context},
            awaitPromise=True,
        )
        assert result["type"] == "success", result
        return json.loads(result["result"]["value"])

    def text(self):
        return self.evaluate("return document.body.innerText")

    def models(self):
        return {row["Model"]: row for row in self.evaluate(READ_MODELS)}


def preferences(dead_port):
    """Firefox looks up no name, and its proxy for all but loopback is a port that refuses it."""
    own = {"network.dns.disabled": True, "network.trr.mode": 5, "network.proxy.type": 1}
    for scheme in ("http", "ssl"):
        own |= {f"network.proxy.{scheme}": "127.0.0.1", f"network.proxy.{scheme}_port": dead_port}
    return own | dict.fromkeys(
        [
            "app.normandy.enabled",
            "app.update.auto",
            "browser.region.update.enabled",
            "datareporting.healthreport.uploadEnabled",
            "datareporting.policy.dataSubmissionEnabled",
            "datareporting.usage.uploadEnabled",
            "dom.push.connection.enabled",
            "extensions.update.enabled",
            "media.gmp-manager.updateEnabled",
            "network.captive-portal-service.enabled",
            "network.connectivity-service.enabled",
            "network.proxy.allow_bypass",
            "network.proxy.failover_direct",
            "toolkit.telemetry.enabled",
        ],
        False,
    )


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    home = tmp_path_factory.mktemp("firefox")
    with contextlib.ExitStack() as stack:
        dead_end = stack.enter_context(socket.socket())
        dead_end.bind(("127.0.0.1", 0))
        (home / "user.js").write_text(
            "".join(
                f'user_pref("{name}", {json.dumps(value)});\n'
                for name, value in preferences(dead_end.getsockname()[1]).items()
            )
        )
        command = ["firefox", "--headless", "--profile", home, "--remote-debugging-port", 0]
        env = {"HOME": home, "MOZ_CRASHREPORTER_DISABLE": 1, "MOZ_DISABLE_NONLOCAL_CONNECTIONS": 1}
        firefox = stack.enter_context(Process([*command, "about:blank"], env))

        def address():
            assert firefox.status is None, firefox
            return re.search(r"(ws://127\.0\.0\.1:\d+)\n", firefox.err)

        async def connect(url):
            session = await closing.enter_async_context(aiohttp.ClientSession())
            return await closing.enter_async_context(session.ws_connect(url))

        wait = stack.enter_context(contextlib.closing(asyncio.new_event_loop())).run_until_complete
        closing = contextlib.AsyncExitStack()
        stack.callback(lambda: wait(closing.aclose()))
        yield Tab(wait, wait(connect(wait_until(address, "Firefox")[1] + "/session")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(put(mlp(0), folder / "mlp.pt2"), folder / f"{MARKUP}.pt2")
    put(Lambda(lambda net, x: x + net.total.add_(1)), folder / "counter.pt2")
    tokens = (torch.ones(2, 3, dtype=torch.int64),)
    put(nn.Embedding(10, 2), folder / "embedding/3/model.pt2", tokens, None)
    (folder / f"{BROKEN}.pt2").write_text("no program")
    return folder


def test_it_shows_each_model_with_its_signature_and_figures(tab, folder):
    with Served(folder, "--capacity", "64MiB") as server:
        for _ in range(5):
            assert_gives(server, "mlp", mlp(0))
        assert server.infer("mlp", torch.ones(1, 5))[0] == 400
        for sequence in (1, 2):
            assert server.step("counter", sequence, torch.ones(1, 4), start=True)[0] == 200
        tab.open(server)
        models = tab.models()
        assert set(models) == {"mlp", "counter", "embedding", MARKUP, BROKEN}
        busy, idle = models["mlp"], models["embedding"]
        assert "forward(input: FP32 [-1, 4]) -> output: FP32 [-1, 3]" in busy["text"]
        assert "forward(input: INT64 [2, 3]) -> output: FP32 [2, 3, 2]" in idle["text"]
        counts = ("Version", "Requests", "Failed", "Waiting", "Sequences")
        assert [busy[each] for each in counts] == ["1", "6", "1", "0", "0"]
        assert [idle[each] for each in counts] == ["3", "0", "0", "0", "0"]
        assert models["counter"]["Sequences"] == "2"

        number, unit = busy["In memory"].split()
        resident = server.metric("resident_bytes", model="mlp")
        assert unit == "KiB" and float(number) == pytest.approx(resident / 1024, rel=0.05)
        assert idle["In memory"].startswith("0 ")
        assert re.search(r"Weights in memory: [1-9][\d.]* KiB of 64(\.0*)? MiB", tab.text())

        assert float(busy["Requests/s"]) > 0 == float(idle["Requests/s"])
        stages = server.statistics("mlp")["inference_stats"]
        mean = 1e-6 * (stages["success"]["ns"] + stages["fail"]["ns"]) / 6
        assert float(busy["Mean, ms"]) == pytest.approx(mean, rel=0.01)
        assert float(busy["99%, ms"].removeprefix("under ")) >= mean
        assert idle["Mean, ms"] == idle["99%, ms"] == ""
        assert models[BROKEN]["text"].strip() == server.ask("/v2/models/%3Cb%3Ebroken")[1]["error"]


def test_names_stay_text_and_nothing_else_is_loaded(tab, folder):
    with Served(folder, "--workers", 0) as server:
        address = tab.open(server)
        assert {MARKUP, BROKEN} <= set(tab.models())
        assert tab.evaluate("return document.title") == "torchrig"
        assert tab.evaluate("return document.querySelectorAll('table :is(img, b)').length") == 0
        # The page's policy would hide from the network what it names in vain.
        named = "[...document.querySelectorAll('[src], [href]')].map(each => each.src ?? each.href)"
        assert tab.evaluate(f"return {named}") == ["data:,"]
        assert [each for each in tab.addresses if each != "data:,"] == [address]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("token", ["", TOKEN])
def test_each_curl_line_works_in_a_shell(tab, folder, token):
    env = {"TORCHRIG_TOKEN": token, "no_proxy": "127.0.0.1"}
    with Served(folder, "--workers", 0, env=env) as server:
        tab.open(server, [token])
        answers = {
            name: [json.loads(run(["sh", "-c", line], env).out) for line in row["commands"]]
            for name, row in tab.models().items()
        }
    assert answers.pop(BROKEN) == [] and len(answers) == 4
    for name, (answer,) in answers.items():
        assert answer.get("model_name") == name and answer["outputs"], answer
    for name in ("mlp", MARKUP):
        output = output_in((200, answers[name][0]))
        torch.testing.assert_close(output, mlp(0)(torch.ones(len(output), 4)))


def test_a_browser_gives_the_token_as_a_password_which_only_reads(tab, folder):
    with Served(folder, "--workers", 0, env={"TORCHRIG_TOKEN": TOKEN}) as server:
        tab.open(server, ["wrong"])
        assert tab.challenges == 2 and "mlp" not in tab.text()
        tab.open(server, [TOKEN])
        assert tab.challenges == 1 and "mlp" in tab.models()
        assert TOKEN not in tab.evaluate("return location + document.documentElement.outerHTML")
        tab.open(server)
        assert tab.challenges == 0 and "mlp" in tab.models()

        # The browser would now add the password to a form that another site makes it send.
        basic = {"Authorization": "Basic " + base64.b64encode(f"other:{TOKEN}".encode()).decode()}
        assert server.ask("/", None, basic)[0] == 200
        posts = {
            "/v2/models/mlp/infer": body_of(input=torch.ones(1, 4)),
            "/v2/repository/models/mlp/unload": "",
        }
        for path, body in posts.items():
            assert server.ask(path, body, basic)[0] == 401
            assert server.ask(path, body, {"Authorization": f"Bearer {TOKEN}"})[0] == 200

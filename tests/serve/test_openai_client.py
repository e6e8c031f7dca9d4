"""OpenAI's own client chats with `patchkit serve` on real SGLang with DDTree."""

import json
import shlex
import subprocess
from contextlib import ExitStack
from urllib.request import Request, urlopen

import openai
import pytest

from tests.support.launch import launching_venv
from tests.support.serving import serving
from tests.support.ssh import Network

ASKED = {
    "model": "default",
    "messages": [{"role": "user", "content": "Hello"}],
    "temperature": 0,
    "max_tokens": 12,
    "logprobs": True,
    "top_logprobs": 2,
}


def scores(entries):
    tokens = [[each.token for each in (entry, *entry.top_logprobs)] for entry in entries]
    return tokens, [each.logprob for entry in entries for each in (entry, *entry.top_logprobs)]


@pytest.mark.launch
@pytest.mark.parametrize(
    ("version", "host"),
    [
        pytest.param("0.5.11", "ct200", marks=pytest.mark.ssh),
        pytest.param("1.0.1", None, marks=pytest.mark.releases),
    ],
)
def test_a_chat_has_the_same_log_probabilities_streamed_and_not(
    patchkit, tmp_path, monkeypatch, version, host
):
    patchkit("pull", "--from", f"pypi:{version}")
    patchkit("apply", "ddtree")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:
        if host:
            network = stack.enter_context(Network(tmp_path / "network"))
            monkeypatch.setenv("PATCHKIT_SSH", network.ssh_command)
            launching_venv(network.add(host), version)
        served = stack.enter_context(serving(patchkit, *(["--on", host] if host else [])))
        chat = openai.OpenAI(base_url=f"{served.url}/v1", api_key=served.key).chat.completions
        [whole] = chat.create(**ASKED).choices
        parts = [part for chunk in chat.create(**ASKED, stream=True) for part in chunk.choices]
        curled = json.loads(subprocess.check_output([*shlex.split(served.curl), "--silent"]))
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{served.url}/v1", api_key="guess").models.list()
        asked = Request(
            f"{served.url}/server_info", None, {"Authorization": f"Bearer {served.key}"}
        )
        counters = json.load(urlopen(asked))["internal_states"][0]["ddtree"]
        assert served.output().count(served.key) == 1

    assert "63" in counters["steps_by_budget"]  # The toy is served with DDTree's own defaults.
    assert curled["choices"][0]["message"]["content"]
    assert "".join(part.delta.content or "" for part in parts) == whole.message.content
    chunks = [part.logprobs.content for part in parts if part.logprobs]
    assert max(map(len, chunks)) > 1  # Only speculation gives several tokens a step.
    tokens, logprobs = scores([entry for chunk in chunks for entry in chunk])
    assert (tokens, pytest.approx(logprobs, abs=1e-5)) == scores(whole.logprobs.content)
    assert len(tokens) == 12

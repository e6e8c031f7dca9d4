import pytest

from patchkit.remote.redact import is_secret, redact, secrets_in


@pytest.mark.parametrize(
    "name",
    [
        *("HUGGING_FACE_HUB_TOKEN", "SSH_KEY", "HF_TOKEN", "WANDB_KEY", "AWS_SECRET_ACCESS_KEY"),
        *("--api-key", "--admin-api-key", "self.api_key", "ssl_keyfile_password", "api_keys"),
    ],
)
def test_a_name_is_secret_alike_in_settings_and_in_text(name):
    assert secrets_in([(name, "hunter2")]) == ["hunter2"]
    assert redact(f"{name}=hunter2 next") == f"{name}=*** next"


@pytest.mark.parametrize("name", ["next_token", "key", "MONKEY", "--max-total-tokens", "top_k"])
def test_the_names_of_ordinary_code_are_left_alone(name):
    assert not is_secret(name)
    assert redact(f"{name}=value") == f"{name}=value"


@pytest.mark.parametrize(
    "text", ["['--api-key', 'hunter2']", "--api-key  hunter2", "api_keys=['a', 'hunter2']"]
)
def test_a_secret_is_masked_in_a_printed_command(text):
    assert "hunter2" not in redact(text)


def test_a_known_secret_is_masked_wherever_it_stands():
    assert redact("bad login: hunter2!", ["hunter2"]) == "bad login: ***!"

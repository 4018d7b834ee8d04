import pytest

from tests.support.fake_hub import TOKEN, FakeHub, client_constants


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
    with FakeHub() as hub:
        for name, value in client_constants(hub.url).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield hub

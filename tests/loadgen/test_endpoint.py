import pytest

from roofcal.loadgen.endpoint import make_endpoint
from roofcal.results.errors import InputError


@pytest.mark.parametrize(
    ("url", "base", "api"),
    [
        ("host:8000", "http://host:8000", None),
        ("http://host:8000/v1/", "http://host:8000", None),
        (" HTTPS://Host/llm/v1 ", "https://host/llm", None),
        ("http://host/v1/chat/completions", "http://host", "chat"),
        ("http://host/v1/team/v1/completions", "http://host/v1/team", "completions"),
        ("http://[::1]:80/v1/models", "http://[::1]", None),
        ("http://me:hunter22@host/a b?sig=abcdefgh", "http://host/a%20b", None),
    ],
)
def test_urls(url, base, api):
    endpoint = make_endpoint(url)
    assert (endpoint.url, endpoint.api) == (base, api)


@pytest.mark.parametrize("url", ["", "ftp://host", "http://host:port", "http://a b", "http://me:hunter22@host:99999"])
def test_bad_urls_are_refused_without_their_secrets(url):
    with pytest.raises(InputError, match="not an HTTP address") as raised:
        make_endpoint(url)
    assert "hunter22" not in str(raised.value)


def test_secrets_are_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("ROOFCAL_API_KEY", "the-key-1234\n")
    monkeypatch.setenv("OPENAI_API_KEY", "someone-elses")
    endpoint = make_endpoint("http://host/?sig=signature9", headers=["X-Team: Token team-secret"])
    assert endpoint.headers == {"x-team": "Token team-secret", "authorization": "Bearer the-key-1234"}
    assert endpoint.target("/v1/models") == "/v1/models?sig=signature9"
    shown = repr(endpoint) + endpoint.scrub("bad the-key-1234, team-secret, signature9" + "." * 250 + "the-key-1234")
    assert not any(secret in shown for secret in ("the-key", "team-secret", "signature9"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"headers": ["just-a-secret"]}, "number 1 is not a header"),
        ({"headers": ["A: just-a-secret\r\nB: c"]}, "not a header"),
        ({"headers": ["Accept-Encoding: gzip"]}, "cannot set Accept-Encoding"),
        ({"api_key_env": "just-a-secret"}, "names no variable"),
        ({"api_key_env": "NO_SUCH_VARIABLE"}, "NO_SUCH_VARIABLE is not set"),
        ({"api": "embeddings"}, "completions or chat"),
        ({"extra_body": {"stream": False}}, "cannot set stream"),
        ({"extra_body": {"n": 2}}, "cannot set n"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    with pytest.raises(InputError, match=words) as raised:
        make_endpoint("host", **flags)
    assert "just-a-secret" not in str(raised.value)

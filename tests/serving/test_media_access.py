"""What a request's media can make the server open. All hosts here are mocks on the loopback."""

import base64
import io
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.fetching import MediaAccess
from tests.serving import harness
from tests.serving.harness import HOST, text_of, wait_until
from tests.serving.test_media import llava

CHAT = "/v1/chat/completions"


def png(size=(9, 9), mode="RGB"):
    Image.new(mode, size, "red").save(file := io.BytesIO(), "png")
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def asking(*urls, **more):
    images = [{"type": "image_url", "image_url": {"url": str(url)}} for url in urls]
    content = [*images, {"type": "text", "text": "what?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 12, **more}


def answer(server, *urls, **more):
    status, text = server.raw("POST", CHAT, asking(*urls, **more))
    assert status == 200, text
    return json.loads(text)["choices"][0]["message"]["content"]


def refusal(server, *urls):
    status, text = server.raw("POST", CHAT, asking(*urls))
    assert status == 400, text
    return json.loads(text)["error"]["message"]


class Images(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/mute":
            self.server.closing.wait()
            return
        target = self.path.partition("/to/")[2] or self.path * (self.path == "/loop")
        self.send_response(302 if target else 404 if self.path == "/gone" else 200)
        if target:
            self.send_header("location", target)
        self.end_headers()
        with suppress(OSError):  # the server hangs up at its limit
            self.wfile.write(png() if self.path != "/huge" else bytes(limits.MEDIA_BYTES + 1))

    def log_message(self, *_):
        pass


@contextmanager
def host():
    mock = ThreadingHTTPServer((HOST, 0), Images)
    mock.asked, mock.closing = [], threading.Event()
    mock.url = f"http://{HOST}:{mock.server_port}"
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    try:
        yield mock
    finally:
        mock.closing.set()
        mock.shutdown()
        mock.server_close()


@pytest.fixture(autouse=True)
def without_proxies(monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server that may reach one host and one folder. Beside each is one that it may not."""
    root = tmp_path_factory.mktemp("site")
    llava(root / "model")
    for name in "public", "public-not":
        (root / name).mkdir()
        (root / name / "a.png").write_bytes(png())
    (root / "public" / "link.png").symlink_to(root / "public-not" / "a.png")
    with host() as listed, host() as other:
        allowed = [f"{HOST}:{listed.server_port}", str(root / "public")]
        with harness.in_thread(root / "model", allowed=allowed) as server:
            server.root, server.listed, server.other = root, listed, other
            yield server


def test_by_default_only_data_urls_are_taken(site):
    path, before = site.root / "public" / "a.png", len(site.listed.asked)
    with harness.in_thread(site.root / "model") as server:
        assert answer(server, data_url(png())) == answer(site, data_url(png()))
        for url in path, path.as_uri(), site.root / "missing", f"{site.listed.url}/a.png":
            assert "--allow-media" in refusal(server, url)
        body = {"messages": asking(f"{site.listed.url}/a.png")["messages"]}
        assert server.raw("POST", "/v1/messages/count_tokens", body)[0] == 400
    assert len(site.listed.asked) == before


def test_what_is_allowed_gives_the_answer_of_its_data_url(site):
    expected, path, url = answer(site, data_url(png())), site.root / "public/a.png", site.listed.url
    for source in path, path.as_uri(), f"{url}/a.png", f"{url}/to/{url}/a.png":
        assert answer(site, source) == expected


def test_no_way_leads_out_of_what_is_allowed(site):
    public, outside = site.root / "public", f"{site.other.url}/a.png"
    private = site.root / "public-not" / "a.png"
    for source in private, public / "link.png", public / ".." / "public-not" / "a.png":
        assert "may not be read" in refusal(site, source)
    disguised = outside.replace("//", f"//{site.listed.url.removeprefix('http://')}@")
    for source in outside, disguised, f"{site.listed.url}/to/{outside}":
        assert "may not be fetched" in refusal(site, source)
    assert "cannot be fetched" in refusal(site, f"{site.listed.url}/to/{private.as_uri()}")
    assert not site.other.asked


def test_a_templates_options_do_not_reach_the_processor(site):
    options = {"images": f"{site.other.url}/a.png", "size": {"shortest_edge": 64}}
    image = data_url(png())
    assert answer(site, image, chat_template_kwargs=options) == answer(site, image)
    nested = asking(image, chat_template_kwargs={"processor_kwargs": options})
    site.raw("POST", CHAT, nested)
    assert not site.other.asked


def test_a_fetch_has_limits(site, monkeypatch):
    url = site.listed.url
    assert f"at most {limits.MEDIA_BYTES:,} bytes" in refusal(site, f"{url}/huge")
    assert "redirected at most" in refusal(site, f"{url}/loop")
    assert "status 404" in refusal(site, f"{url}/gone")
    monkeypatch.setattr(limits, "MEDIA_BYTES", len(png()) + 1)
    assert "at most" in refusal(site, f"{url}/a.png", site.root / "public" / "a.png")
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.1)
    assert "took over 0.1 s" in refusal(site, f"{url}/mute")


def test_a_host_that_never_answers_holds_up_no_other_request(site, monkeypatch):
    monkeypatch.setattr(limits, "FETCH_SECONDS", harness.PATIENCE)
    before = site.listed.asked.count("/mute")
    waiting = [site.send("POST", CHAT, asking(f"{site.listed.url}/mute")) for _ in range(40)]
    wait_until(lambda: site.listed.asked.count("/mute") == before + 40)
    assert text_of(site.chat("hi")) and answer(site, f"{site.listed.url}/a.png")
    for connection in waiting:
        connection.close()


def test_more_requests_with_media_than_are_decoded_at_once_all_get_their_turn(site):
    body = asking(data_url(png()))
    connections = [site.send("POST", CHAT, body) for _ in range(3 * limits.DECODED_REQUESTS)]
    connections.pop(0).close()
    replies = [json.load(connection.getresponse()) for connection in connections]
    assert {r["choices"][0]["message"]["content"] for r in replies} == {
        answer(site, data_url(png()))
    }


def test_what_a_processor_makes_of_small_images_has_a_limit(site, monkeypatch):
    monkeypatch.setattr(limits, "PROCESSED_BYTES", 2 * 3 * 8 * 8 * 4)  # two images of this model's
    assert answer(site, *[data_url(png((1, 1)))] * 2)
    assert "send fewer" in refusal(site, *[data_url(png((1, 1)))] * 3)


@pytest.mark.parametrize("name", ["", "./no/such/folder", "example.com/images", "*", "a:b"])
def test_a_flag_that_names_neither_a_host_nor_a_folder(name):
    with pytest.raises(ValueError, match=r"--allow-media .* is neither a folder"):
        MediaAccess([name])

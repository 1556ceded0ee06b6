"""Models by name, against a mock of the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

import greta
from greta.llm.checkpoints import open_checkpoint
from greta.llm.sources import locate
from tests.support import gguf_files

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        files, headers = self.server.repositories.get(f"{owner}/{name}"), {"X-Repo-Commit": COMMIT}
        self.server.requests.append(path)
        if name == "gated":
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        if files is None or rest[1:2] not in ([], ["main"], [COMMIT]):
            code = "RepoNotFound" if files is None else "RevisionNotFound"
            return self.reply(404, b"", {"X-Error-Code": code})
        oids = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if rest[:1] == ["resolve"]:
            file = "/".join(rest[2:])
            if self.command == "GET":
                self.server.fetched.append(file)
            return self.reply(200, files[file], headers | {"ETag": f'"{oids[file]}"'})
        info = {
            "id": f"{owner}/{name}",
            "sha": COMMIT,
            "siblings": [{"rfilename": f} for f in files],
        }
        tree = [dict(type="file", path=f, size=len(files[f]), oid=oids[f]) for f in files]
        self.reply(200, json.dumps(tree if rest[:1] == ["tree"] else info).encode(), headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def repositories(tiny, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("gguf"), gguf_files.convert(tiny)
    whole = gguf_files.write(folder / "whole.gguf", *model).read_bytes()
    gguf_files.write(folder / "tiny-F32.gguf", *model, split_max_tensors=12)
    names = ["tiny-Q4_K_M", "tiny-Q4_K_S", "tiny.q4_0", "tiny-Q4_0_4_4", "tiny-F16", "tiny-BF16"]
    names += ["mtp-tiny-Q4_0", "dflash-tiny-BF16"]
    plain = {path.name: path.read_bytes() for path in tiny.iterdir()}
    extras = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "model.py"], b"?")
    return {
        "a/tiny-GGUF": {f"{name}.gguf": whole for name in [*names, "mmproj-F16"]}
        | {f"F32/{path.name}": path.read_bytes() for path in folder.glob("tiny-*")}
        | {"config.json": b"{}"},
        "a/tiny": plain | extras,
        "a/strange": plain | {"config.json": b'{"model_type": "mamba"}'},
    }


@pytest.fixture
def hub(repositories, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.requests, server.fetched = repositories, [], []
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    files = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("a/tiny-GGUF:q4_k_s", ["tiny-Q4_K_S.gguf"]),
        ("a/tiny-GGUF", ["tiny-Q4_K_M.gguf"]),
        ("hf.co/a/tiny-GGUF:Q4_0", ["tiny.q4_0.gguf"]),
        ("a/tiny-GGUF:F16", ["tiny-F16.gguf"]),
        ("a/tiny-GGUF:tiny-BF16.gguf", ["tiny-BF16.gguf"]),
        ("a/tiny-GGUF:F32", [f"F32/tiny-F32-0000{i}-of-00002.gguf" for i in (1, 2)]),
    ],
)
def test_only_the_quantisation_is_fetched_and_then_it_works_offline(hub, name, files):
    assert len(open_checkpoint(name).config.layers) == 2
    assert sorted(hub.fetched) == files
    hub.requests.clear()
    assert locate(name).revision == locate(name, COMMIT).revision == COMMIT
    assert (
        len(greta.LLM(name, "cpu").generate("a", max_tokens=2, ignore_eos=True)[0].token_ids) == 2
    )
    assert not hub.requests


def test_what_is_cached_does_not_change_which_file_a_name_means(hub):
    locate("a/tiny-GGUF:F16")
    assert locate("a/tiny-GGUF").files[0].name == "tiny-Q4_K_M.gguf"
    assert locate("a/tiny-GGUF:Q4_K_S").files[0].name == "tiny-Q4_K_S.gguf"


def test_a_download_is_still_found_after_main_has_moved(hub):
    (file,) = locate("a/tiny-GGUF:F16").files
    (file.parents[1] / ("f" * 40)).mkdir()
    (file.parents[2] / "refs/main").write_text("f" * 40)
    hub.repositories = {}
    assert locate("a/tiny-GGUF:F16").files == locate("a/tiny-GGUF").files == (file,)


def test_safetensors_come_alone_and_a_partial_download_is_finished(hub, tiny):
    weights = locate("a/tiny").files[-1]
    assert sorted(hub.fetched) == sorted(path.name for path in tiny.iterdir())
    hub.fetched.clear()
    weights.resolve().unlink()
    weights.unlink()
    assert open_checkpoint("a/tiny").tokenizer
    assert hub.fetched == ["model.safetensors"]


def test_every_file_of_the_index_is_fetched_whatever_its_name(hub):
    """compressed-tensors saves an MTP head in a file of its own."""
    files = dict(hub.repositories["a/tiny"])
    shards = ["model-00001-of-00001.safetensors", "model_mtp.safetensors"]
    files |= dict.fromkeys(shards, files.pop("model.safetensors"))
    index = {"weight_map": dict(zip(("lm_head.weight", "mtp.fc.weight"), shards, strict=True))}
    hub.repositories = {"a/b": files | {"model.safetensors.index.json": json.dumps(index).encode()}}
    assert [file.name for file in locate("a/b").files[-2:]] == shards


@pytest.mark.parametrize(
    ("cause", "name", "revision"),
    [
        ("has no Q2_K; .*tiny-Q4_K_M.gguf", "a/tiny-GGUF:Q2_K", None),
        ("has no GGUF file, so no Q8_0", "a/tiny:Q8_0", None),
        ("model_type = 'mamba'", "a/strange", None),
        ("no such model on the hub", "a/absent", None),
        ("no revision 'v9'", "a/tiny", "v9"),
        ("gated; .*hf auth login", "a/gated", None),
        ("no such folder or file$", "absent.gguf", None),
        pytest.param("no such folder or file$", "a" * 300, None, id="long"),
    ],
)
def test_refusals_come_before_any_weights(hub, cause, name, revision):
    with pytest.raises(greta.ModelError, match=cause):
        open_checkpoint(name, revision)
    assert not [file for file in hub.fetched if not file.endswith(".json")]


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    with pytest.raises(greta.ModelError, match=r"cache cannot be written .*set HF_HOME"):
        locate("a/tiny-GGUF")


def test_a_hub_that_does_not_answer_is_asked_once(hub, monkeypatch):
    monkeypatch.setattr(Handler, "reply", lambda *_: None)
    with pytest.raises(greta.ModelError, match="the download failed"):
        locate("a/tiny")
    assert len(hub.requests) == 1

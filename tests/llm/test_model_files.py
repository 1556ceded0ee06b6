"""Checkpoints as they really arrive: rearranged, edited, damaged, or not what they claim."""

import gzip
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
from decimal import Decimal

import gguf
import numpy as np
import pytest

import greta
from greta.llm import listing
from greta.llm.checkpoints import gguf_file, open_checkpoint
from tests.support import gguf_files, models
from tests.support.devices import open_device
from tests.support.families import OLMO3
from tests.support.models import edit_json, edit_weights

IDS = [1, 2, 3, 4]
EPSILON = "llama.attention.layer_norm_rms_epsilon"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def want(tiny):
    return greta.LLM(tiny, "cpu").logits(IDS)


@pytest.fixture(scope="module")
def converted(tiny):
    return gguf_files.convert(tiny)


@pytest.fixture
def write(converted, tmp_path):
    def write_gguf(metadata=(), tensors=(), name="model.gguf", **options):
        merged = {k: v for k, v in (converted[1] | dict(tensors)).items() if v is not None}
        return gguf_files.write(tmp_path / name, converted[0] | dict(metadata), merged, **options)

    return write_gguf


def logits(model):
    return greta.LLM(model, "cpu").logits(IDS)


def assert_refused(model, cause):
    """With a message of one line, before the device is asked for any memory."""
    with open_device("cpu") as dev:
        with pytest.raises(greta.ModelError, match=cause) as caught:
            greta.LLM(model, dev)
        assert dev.memory_stats().peak == 0
    assert "\n" not in str(caught.value)


TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_tied_embeddings_load_under_either_name_or_both(tiny_copy, cpu):
    """mod-tied-embeddings"""
    edit_weights(tiny_copy, lambda tensors: tensors.pop(HEAD))
    assert_refused(tiny_copy, r"lacks the tensor lm_head\.weight")
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    results = set()
    for change in (len, lambda t: t.update({HEAD: t[TABLE]}), lambda t: t.pop(TABLE)):
        edit_weights(tiny_copy, change)
        with open_device("cpu") as dev:
            results.add((greta.LLM(tiny_copy, dev).logits(IDS).tobytes(), dev.memory_stats().peak))
    assert len(results) == 1


def test_a_head_that_was_trained_apart_is_used_though_the_config_ties_it(tiny_copy, want):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(logits(tiny_copy), want)


def test_ropes_spellings_agree(tiny_copy, write):
    """mod-rope-spellings"""
    linear, base = {"rope_type": "linear", "factor": 2.0}, {"rope_theta": 2e5}
    spellings = [
        base | {"rope_scaling": {"type": "linear", "factor": 2}},
        base | {"rope_scaling": linear},
        {"rope_parameters": linear | base},
        {"rope_parameters": {"rope_type": "default"} | base, "rope_scaling": linear},
    ]
    found = []
    for spelling in spellings:
        absent = dict.fromkeys(["rope_theta", "rope_scaling", "rope_parameters"])
        edit_json(tiny_copy / "config.json", **absent | spelling)
        found.append(open_checkpoint(tiny_copy).config.layers[0].mixer.rope.frequencies)
    for key in ("llama.rope.scaling.factor", "llama.rope.scale_linear"):
        path = write({"llama.rope.freq_base": 2e5, key: 2.0})
        found.append(open_checkpoint(path).config.layers[0].mixer.rope.frequencies)
    plain = np.array([float(200_000 ** (Decimal(-i) / 16)) for i in range(16)])  # rounded once
    assert set(found) == {tuple(plain / 2)}

    factors = np.repeat([1.0, 1.0, 2.5, 8.0], 4)
    path = write({"llama.rope.freq_base": 2e5}, {"rope_freqs.weight": factors})
    assert open_checkpoint(path).config.layers[0].mixer.rope.frequencies == tuple(plain / factors)


def test_yarns_attn_factor_multiplies_its_own(tiny_copy, write):
    """mod-yarn-attn-factor"""
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.75}
    edit_json(tiny_copy / "config.json", rope_scaling=yarn)
    stated = {"type": "yarn", "factor": 4.0, "attn_factor": 0.75}
    path = write({f"llama.rope.scaling.{key}": value for key, value in stated.items()})
    for model in (tiny_copy, path):
        scale = open_checkpoint(model).config.layers[0].mixer.rope.scale
        assert scale == pytest.approx(0.75 * (1 + 0.1 * np.log(4)))


def test_the_attn_factor_of_olmo_3s_files_is_yarns_own(tmp_path):
    models.save_random(tmp_path, **OLMO3)
    metadata, tensors = gguf_files.convert(tmp_path)
    metadata["olmo2.rope.scaling.attn_factor"] = own = float(1 + 0.1 * np.log(4))
    layers = open_checkpoint(gguf_files.write(tmp_path / "a.gguf", metadata, tensors)).config.layers
    assert [layer.mixer.rope.scale for layer in layers] == pytest.approx([1, 1, 1, own, 1])


@pytest.mark.parametrize(
    "index", ["", '{"weight_map": {"a": "model.safetensors", "b": "model_mtp.safetensors"}}']
)
def test_an_index_beside_a_model_of_one_file_is_not_read(tiny_copy, want, index):
    """Locks and receipts of the first release list that one file."""
    (tiny_copy / listing.INDEX).write_text(index)
    (answer,) = greta.LLM(tiny_copy, "cpu").generate([IDS], max_tokens=1)
    assert answer.token_ids == [want[-1].argmax()]


def test_suppressed_tokens_are_not_written(tiny_copy, write, want):
    second, first = np.argsort(want[-1])[-2:].tolist()
    edit_json(tiny_copy / "generation_config.json", suppress_tokens=[first, 10**6])
    for model in (tiny_copy, write({"tokenizer.ggml.suppress_tokens": [first]})):
        llm = greta.LLM(model, "cpu")
        assert llm.generate([IDS], max_tokens=1)[0].token_ids == [second]
        assert llm.generate([IDS], max_tokens=1, logit_bias={first: 0})[0].token_ids == [first]


def test_a_stated_head_size_wins_over_division(tmp_path):
    """mod-head-dim and mod-gguf-qk-permutation"""
    reference = models.save_random(tmp_path, "float32", hidden_size=64, head_dim=32)
    metadata, tensors = gguf_files.convert(tmp_path)
    k = models.load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.k_proj.weight"]
    np.testing.assert_array_equal(tensors["blk.0.attn_k.weight"][32:36], k[[32, 48, 33, 49]])
    for model in (tmp_path, gguf_files.write(tmp_path / "a.gguf", metadata, tensors)):
        np.testing.assert_allclose(logits(model), models.logits(reference, IDS), atol=1e-4)
    edit_json(tmp_path / "config.json", head_dim=None)
    assert_refused(tmp_path, r"q_proj.weight .* has shape \(128, 64\), .* calls for \(64, 64\)")


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("model_type = 'mamba', .*llama", {"model_type": "mamba", "auto_map": {"a": "b.C"}}),
        ("lacks model_type", {"model_type": None}),
        ("architectures = .*Classification", {"architectures": ["LlamaForSequenceClassification"]}),
        ("rope_type = 'warp'", {"rope_parameters": {"rope_type": "warp"}}),
        ("type = 'warp'", {"rope_scaling": {"type": "warp"}}),
        ("sets 'mrope_section'", {"rope_scaling": {"mrope_section": [1]}}),
        ("lacks factor", {"rope_scaling": {"type": "linear"}}),
        ("quantization_config lacks quant_method", {"quantization_config": {"bits": 4}}),
        (r"lacks the tensor model\.layers\.0\.mlp\.gate_proj\.bias", {"mlp_bias": True}),
        ("sets 'no_rope_layers'", {"no_rope_layers": [1, 0]}),
        ("no_rope_layers = ", {"model_type": "smollm3", "no_rope_layers": [1]}),
        ("sets 'final_logit_softcapping'", {"final_logit_softcapping": 30.0}),
        ("is_causal = False", {"is_causal": False}),
        ("hidden_act = 'mish', .*silu", {"hidden_act": "mish"}),
        ("layer_types = ", {"model_type": "mistral", "layer_types": ["linear_attention"] * 2}),
        ("tie_word_embeddings = 'false'", {"tie_word_embeddings": "false"}),
        ("eos_token_id = '257'", {"eos_token_id": "257"}),
        ("lacks hidden_size", {"hidden_size": None}),
        ("vocab_size = '300'", {"vocab_size": "300"}),
        ("num_key_value_heads = 3", {"num_key_value_heads": 3}),
        ("num_hidden_layers = 1000000000", {"num_hidden_layers": 10**9}),
        (r"lacks the tensor model\.layers\.2\.self_attn\.q_proj", {"num_hidden_layers": 3}),
        (r"lacks the tensor model\.layers\.0\.self_attn\.q_proj\.bias", {"attention_bias": True}),
        (r"has shape \(200, 96\)", {"intermediate_size": 10**9}),
    ],
)
def test_configs_that_cannot_be_honoured(tiny_copy, cause, changes):
    edit_json(tiny_copy / "config.json", **changes)
    assert_refused(tiny_copy, cause)


@pytest.mark.parametrize(
    ("cause", "metadata", "tensors"),
    [
        ("general.architecture = 'clip', .*llama", {"general.architecture": "clip"}, {}),
        ("general.type = 'adapter'", {"general.type": "adapter"}, {}),
        ("sets 'llama.attention.clamp_kqv'", {"llama.attention.clamp_kqv": 8.0}, {}),
        ("sets 'llama.a_future_option'", {"llama.a_future_option": 1}, {}),
        ("llama.attention.causal = False", {"llama.attention.causal": False}, {}),
        ("llama.rope.scaling.type = 'warp'", {"llama.rope.scaling.type": "warp"}, {}),
        ("sets 'llama.rope.scaling.attn_factor'", {"llama.rope.scaling.attn_factor": 2.0}, {}),
        ("lacks llama.attention.layer_norm_rms_epsilon", {EPSILON: None}, {}),
        ("lacks llama.block_count", {"llama.block_count": None}, {}),
        (r"llama.attention.head_count = \[4, 2\]", {"llama.attention.head_count": [4, 2]}, {}),
        ("rope_freqs.weight = .*16 positive", {}, {"rope_freqs.weight": np.ones(3)}),
        ("lacks the tensor blk.1.ffn_down.weight", {}, {"blk.1.ffn_down.weight": None}),
        ("lacks the tensor blk.0.ffn_gate.bias", {}, {"blk.0.ffn_up.bias": np.ones(200)}),
        ("has the tensor 'blk.0.attn_sinks.weight'", {}, {"blk.0.attn_sinks.weight": np.ones(4)}),
        ("has no token_embd.weight", {}, {"token_embd.weight": None}),
        (
            r"model.gguf has tensors of type IQ1_S \(such as 'a'\), TQ1_0 \(such as 'b'\)",
            {},
            {"a": (np.zeros(50, np.uint8), "IQ1_S"), "b": (np.zeros(54, np.uint8), "TQ1_0")},
        ),
    ],
)
def test_gguf_files_that_cannot_be_honoured(write, cause, metadata, tensors):
    assert_refused(write(metadata, tensors), cause)


def test_our_numbers_of_tensor_types_are_the_packages():
    theirs = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    assert all(theirs.get(number, name) == name for number, name in gguf_file.TYPES.items())


def test_a_tensor_is_never_ignored_or_misread(tiny_copy):
    bias = "model.layers.1.self_attn.o_proj.bias"
    edit_weights(tiny_copy, lambda tensors: tensors.update({bias: np.ones(96, np.float32)}))
    assert_refused(tiny_copy, f"has the tensor '{bias}'")
    edit_weights(tiny_copy, lambda tensors: tensors.update({bias: np.ones(96, np.int8)}))
    assert_refused(tiny_copy, "model.safetensors has tensors of type I8")


def test_names_that_training_tools_leave_behind(tiny_copy, want):
    def wrap(tensors):
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(16)
        tensors["v_head.summary.weight"] = np.ones((1, 96), np.float32)
        for name in list(tensors):
            tensors[f"_orig_mod.{name}"] = tensors.pop(name)

    edit_weights(tiny_copy, wrap)
    np.testing.assert_array_equal(logits(tiny_copy), want)


def test_a_file_that_was_cut_short_says_how_much_is_missing(tiny_copy, write):
    """mod-truncated"""
    header = json.dumps({"w": {"dtype": "F32", "shape": [16, 16], "data_offsets": [0, 1024]}})
    data = struct.pack("<Q", len(header)) + header.encode() + bytes(600)
    (tiny_copy / "model.safetensors").write_bytes(data)
    os.truncate(path := write(), path.stat().st_size - 424)
    for model, name in ((tiny_copy, "model.safetensors"), (path, "model.gguf")):
        assert_refused(model, f"{name} is cut short: .* 424 are missing; .*download it again")


def test_a_cut_anywhere_is_noticed(tiny_copy, write):
    for path in (write(), tiny_copy / "model.safetensors"):
        for size in [*range(9000, 40, -97), *range(40, 8, -1)]:
            os.truncate(path, size)
            with pytest.raises(greta.ModelError, match=f"{path.name} is cut short"):
                open_checkpoint(path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_json_that_was_cut_short_is_named(tiny_copy, name):
    (tiny_copy / name).write_bytes((tiny_copy / name).read_bytes()[:-99])
    assert_refused(tiny_copy, f"{name}.*download it again")


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("Git LFS pointer; run `git lfs pull`", b"version https://git-lfs.github.com/spec/v1\n"),
        ("a web page", b"\n<!DOCTYPE html><html>"),
        ("a server's error message", b"Entry not found"),
        ("a pickle, which greta never opens", pickle.dumps({"weight": [1.0] * 9})),
        ("compressed", gzip.compress(b"GGUF")),
        ("begins with zeros", bytes(4096)),
        ("download it again", b""),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "tokenizer.json"])
def test_a_wrong_file_is_recognised(tiny_copy, name, cause, data):
    (tiny_copy / name).write_bytes(data)
    assert_refused(tiny_copy / name, f"{name} .*{cause}")


@pytest.mark.parametrize(
    ("cause", "after", "data"),
    [
        ("version 1 of GGUF", (b"GGUF", 0), struct.pack("<I", 1)),
        ("big-endian", (b"GGUF", 0), struct.pack(">I", 3)),
        ("announces 1,152,921,504,606,846,976 items", (b"GGUF", 4), struct.pack("<Q", 2**60)),
        ("claims to reach byte", (b"GGUF", 20), struct.pack("<Q", 2**60)),
        ("announces", (b"tokenizer.ggml.tokens", 8), struct.pack("<Q", 2**40)),
        ("value of type 9", (b"tokenizer.ggml.tokens", 4), struct.pack("<I", 9)),
        ("has 4000000000 axes", (b"output_norm.weight", 0), struct.pack("<I", 4 * 10**9)),
        ("is cut short", (b"output_norm.weight", 4), struct.pack("<Q", 2**62)),
        (r"shape \(0,\)", (b"output_norm.weight", 4), struct.pack("<Q", 0)),
        ("type number 999", (b"output_norm.weight", 12), struct.pack("<I", 999)),
        ("overlaps", (b"output_norm.weight", 16), struct.pack("<Q", 32)),
        ("at offset 3", (b"output_norm.weight", 16), struct.pack("<Q", 3)),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_sizes_in_a_gguf_header_are_checked(write, cause, after, data):
    whole = bytearray((path := write()).read_bytes())
    at = whole.index(after[0]) + len(after[0]) + after[1]
    whole[at : at + len(data)] = data
    path.write_bytes(whole)
    assert_refused(path, f"model.gguf .*{cause}")


def test_a_repositorys_code_and_pickles_are_never_run(tiny_copy, want):
    ran = tiny_copy / "ran"
    (tiny_copy / "custom.py").write_text(f"open({str(ran)!r}, 'w')")
    (tiny_copy / "pytorch_model.bin").write_bytes(f"cbuiltins\nopen\n(V{ran}\nVw\ntR.".encode())
    edit_json(tiny_copy / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    np.testing.assert_array_equal(logits(tiny_copy), want)
    (tiny_copy / "model.safetensors").unlink()
    assert_refused(tiny_copy, "never reads pickled weights")
    assert_refused(tiny_copy / "pytorch_model.bin", "not a GGUF file")
    assert not ran.exists()


def test_gguf_in_parts(write, tmp_path):
    want = logits(write())
    write(name="m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*"))
    np.testing.assert_array_equal(logits(second), want)
    shutil.copy(first, tmp_path / "renamed.gguf")
    assert_refused(tmp_path / "renamed.gguf", "one of 3 parts")
    third.unlink()
    assert_refused(first, "m-00003-of-00003.gguf is missing")


def test_a_shard_that_is_missing_is_named_with_or_without_the_index(tmp_path):
    models.save_random(tmp_path, shard="200KB")
    want = logits(tmp_path)
    index, last = tmp_path / "model.safetensors.index.json", max(tmp_path.glob("model-*"))
    aside = last.rename(tmp_path / "download.part")
    for _ in range(2):
        assert_refused(tmp_path, f"{last.name} is missing")
        index.unlink(missing_ok=True)
    aside.rename(last)
    np.testing.assert_array_equal(logits(tmp_path), want)


def test_folders_as_they_arrive(tiny, tiny_copy, tmp_path, want, monkeypatch):
    (tiny_copy / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    shutil.copy(tiny_copy / "model.safetensors", tiny_copy / "consolidated.safetensors")
    folder = tiny_copy.rename(tmp_path / "módel [1]: 模型*")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (f"{folder}/", f"~/{folder.name}", folder / "config.json"):
        np.testing.assert_array_equal(logits(name), want)
    assert_refused(tmp_path, "but its folder módel")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../../blobs/0123")
    assert_refused(folder, "model.safetensors links to a file that is gone")


@pytest.mark.parametrize(
    ("cause", "names"),
    [
        ("a LoRA adapter", ["adapter_config.json", "adapter_model.safetensors"]),
        ("a diffusion model", ["diffusion_pytorch_model.safetensors"]),
        ("a diffusion model", ["model_index.json", "text_encoder/config.json"]),
        ("an ONNX export", ["onnx/model.onnx"]),
        ("an OpenVINO export", ["openvino_model.xml", "openvino_model.bin"]),
        ("a Core ML export", ["m.mlpackage/Manifest.json"]),
        ("Ollama's store", ["blobs/sha256-0a1b"]),
        ("its maker's own format", ["params.json", "consolidated.00.pth"]),
        ("only a vision tower", ["mmproj-F16.gguf"]),
    ],
)
@pytest.mark.parametrize("beside", [[], ["config.json", "tokenizer.json", "training_args.bin"]])
def test_a_folder_of_another_kind_is_named_whatever_lies_in_it(tmp_path, cause, names, beside):
    for name in (*names, *beside):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    assert_refused(tmp_path, cause)


def test_an_adapter_that_was_left_beside_a_merged_model_is_passed_over(tiny_copy, want):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tiny_copy / name).write_text("{}")
    np.testing.assert_array_equal(logits(tiny_copy), want)


def test_a_folder_of_gguf_files_and_a_file_without_an_ending(write, tmp_path):
    plain = write(name="tiny-F32.gguf")
    write(name="mmproj-F32.gguf", metadata={"general.architecture": "clip"})
    assert open_checkpoint(tmp_path).files == (plain,)
    half = write(name="tiny-F16.gguf", types=lambda name: "F16")
    assert_refused(tmp_path, "several GGUF files.*tiny-F16.gguf, tiny-F32.gguf")
    assert open_checkpoint(f"{tmp_path}:f16").files == (half,)
    blob = plain.rename(tmp_path / "sha256-0a1b")
    assert open_checkpoint(blob).files == (blob,)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_that_an_editor_has_saved(tiny_copy, encoding):
    (tiny_copy / "chat_template.jinja").write_text("é\n{{ messages[0].content }}\n", "utf-8")
    before = open_checkpoint(tiny_copy)
    for path in [*tiny_copy.glob("*.json"), tiny_copy / "chat_template.jinja"]:
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    after = open_checkpoint(tiny_copy)
    assert (after.config, after.stop_tokens) == (before.config, before.stop_tokens)
    assert after.tokenizer.encode_chat(HELLO) == before.tokenizer.encode_chat(HELLO)


def test_what_fuzzing_found(tiny_copy):
    with pytest.raises(greta.ModelError, match="neither"):
        listing.choose("here", ["", "a//b"], None)
    edit_json(tiny_copy / "tokenizer_config.json", eos_token="\ud800")
    assert open_checkpoint(tiny_copy).tokenizer.end_token is None


def test_a_tensor_without_axes_is_refused(tiny_copy):
    scalar = {"model.layers.0.mlp.up_proj.weight": np.ones((), np.float32)}
    edit_weights(tiny_copy, lambda tensors: tensors.update(scalar))
    assert_refused(tiny_copy, r"has shape \(\)")


def test_in_an_ascii_locale(tiny_copy, write):
    tiny_copy = tiny_copy.rename(tiny_copy.with_name("módel"))
    source = "é模{{ messages[0].content }}"
    (tiny_copy / "chat_template.jinja").write_text(source, "utf-8")
    script = (
        "import sys, greta.llm.checkpoints\n"
        "for model in sys.argv[1:]:\n"
        "    tokenizer = greta.llm.checkpoints.open_checkpoint(model).tokenizer\n"
        "    print(tokenizer.encode_chat([{'role': 'user', 'content': 'hello'}]))"
    )
    ascii_only = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    converted = write({"tokenizer.chat_template": source, "tokenizer.ggml.add_bos_token": False})
    command = [sys.executable, "-c", script, tiny_copy, converted]
    printed = subprocess.check_output(command, env=os.environ | ascii_only, text=True)
    assert printed == f"{open_checkpoint(tiny_copy).tokenizer.encode_chat(HELLO)}\n" * 2

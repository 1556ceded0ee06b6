"""Tokenizers of both file formats, and chat templates."""

import io
import json
import signal
import threading
import unicodedata

import pytest
import sentencepiece
import tokenizers
from transformers import Qwen2Tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

import greta
from greta.llm import template
from greta.llm.checkpoints import gguf_file, gguf_tokenizer, open_checkpoint
from greta.llm.files import map_file
from greta.llm.settings import Settings
from greta.llm.tokenizer import Detokenizer
from tests.support import gguf_files, llama_source
from tests.support.gguf_files import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from tests.support.models import BOS, EOS, edit_json, edit_weights
from tests.support.paths import MIXED, PROSE

TEXTS = [MIXED, *MIXED.splitlines(), PROSE[:2000], " a", "  a  ", "\r\n", ""]
HELLO = [{"role": "user", "content": "hello"}]


def from_gguf(metadata):
    return gguf_tokenizer.read(Settings("model.gguf", metadata))


def streamed(tokenizer, ids, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def trained(folder, rule):
    """With Qwen2's pipeline, or with the rule as transformers spells it."""
    tokenizer = Qwen2Tokenizer().backend_tokenizer
    if not rule.startswith("qwen"):
        tokenizer.normalizer = None
    if rule != "qwen2":
        steps = tokenizers.pre_tokenizers
        tokenizer.pre_tokenizer = steps.Sequence(
            [
                steps.Split(tokenizers.Regex(GGUF_PRE_TOKENIZER_SPLITS[rule]), "isolated"),
                steps.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    tokenizer.train_from_iterator([MIXED], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    return tokenizer, gguf_files.vocabulary(folder, tokenizer.get_vocab_size(), rule)


@pytest.mark.parametrize("rule", ["qwen2", "llama-bpe", "dbrx", "tekken", "gpt-4o", "qwen35"])
def test_a_named_rule_splits_as_the_original_does(tmp_path, rule):
    """mod-gguf-pretokenizer"""
    original, metadata = trained(tmp_path, rule)
    metadata["tokenizer.ggml.add_bos_token"] = False
    ours, generic = from_gguf(metadata), from_gguf(metadata | {"tokenizer.ggml.pre": "gpt-2"})
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text).ids
    assert generic.encode("f(a)->12345") != ours.encode("f(a)->12345")


@pytest.mark.parametrize("rule", ["deepseek-v3", "glm4"])
def test_a_rule_that_transformers_lacks_splits_as_in_llama_cpp(tmp_path, rule):
    _, metadata = trained(tmp_path, "gpt-4o")
    metadata |= {"general.architecture": "llama", "tokenizer.ggml.pre": rule}
    path = gguf_files.write(tmp_path / "vocabulary.gguf", metadata, {})
    (tmp_path / "text").write_bytes(MIXED.encode())
    options = ("-f", tmp_path / "text", "--ids", "--no-escape", "--no-bos")
    printed = gguf_files.llama_cpp("llama-tokenize", "-m", path, *options)
    theirs = json.loads(printed.splitlines()[-1])  # Vulkan's validation layer may speak first.
    assert from_gguf(metadata | {"tokenizer.ggml.add_bos_token": False}).encode(MIXED) == theirs


def real_vocabulary(name):
    path = llama_source.folder() / "models" / f"ggml-vocab-{name}.gguf"
    return path, gguf_file.read(path, map_file(path)).metadata


@pytest.mark.parametrize("name", ["qwen35", "gemma-4"])
def test_real_vocabularies_give_the_tokens_that_llama_cpp_has_on_record(name):
    path, metadata = real_vocabulary(name)
    ours = from_gguf(metadata)
    texts, ids = (
        path.with_suffix(f".gguf.{kind}").read_bytes().decode() for kind in ("inp", "out")
    )
    cases = list(zip(texts.split("\n__ggml_vocab_test__\n"), ids.split("\n"), strict=False))
    assert len(cases) > 40
    for text, line in cases:
        if unicodedata.is_normalized("NFC", text):  # llama.cpp skips that step of Qwen's.
            assert ours.encode_bare(text) == list(map(int, line.split()))
            assert ours.decode(ours.encode(text)) == text


def test_gemma_4s_special_tokens_as_its_first_files_have_them():
    _, metadata = real_vocabulary("gemma-4")
    metadata["tokenizer.ggml.token_type"][1] = NORMAL
    metadata |= {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.eos_token_id": 106}
    ours = from_gguf(metadata | {"tokenizer.chat_template": "{{ messages[0].content }}"})
    assert ours.encode("") == [ours.token_id("<bos>")]
    stops = gguf_tokenizer.stop_tokens(Settings("", metadata), ours)
    assert set(map(ours.spelling, stops)) == {"<eos>", "<turn|>"}
    for mark in ("<|channel>", "<channel|>", "<|tool_call>", "<tool_response|>", '<|"|>'):
        assert ours.token_id(mark) not in ours.encode_chat([{"role": "user", "content": mark}])


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("lacks tokenizer.ggml.pre", {"pre": None}),
        ("tokenizer.ggml.pre = 'default', .*qwen2", {"pre": "default"}),
        ("tokenizer.ggml.model = 'rwkv'", {"model": "rwkv"}),
        ("lacks tokenizer.ggml.merges", {"merges": None}),
        ("tokenizer in model.gguf is damaged", {"merges": ["no such"]}),
        ("tokenizer.ggml.token_type = .*as long as", {"token_type": [1]}),
        ("tokenizer.ggml.tokens = .*a list of str", {"tokens": [1, 2]}),
    ],
)
def test_a_vocabulary_that_cannot_be_honoured(tiny, cause, changes):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with pytest.raises(greta.ModelError, match=cause):
        from_gguf(gguf_files.vocabulary(tiny, 300, "gpt-2") | changes)


def pieces(**options):
    """A SentencePiece model, trained as Llama 2's was, and its vocabulary as GGUF holds it."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.splitlines(), *MIXED.splitlines()[:8]]),
        model_writer=model,
        model_type="bpe",
        vocab_size=1200,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **options,
    )
    sp = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids, own = range(len(sp)), options.get("user_defined_symbols", [])
    tests = {UNKNOWN: sp.is_unknown, CONTROL: sp.is_control, BYTE: sp.is_byte}
    tests[USER_DEFINED] = lambda i: sp.id_to_piece(i) in own
    return sp, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [
            piece.replace("▁", " ") if piece in own else piece for piece in map(sp.id_to_piece, ids)
        ],
        "tokenizer.ggml.scores": list(map(sp.get_score, ids)),
        "tokenizer.ggml.token_type": [next((k for k in tests if tests[k](i)), NORMAL) for i in ids],
        "tokenizer.ggml.bos_token_id": sp.bos_id(),
        "tokenizer.ggml.eos_token_id": sp.eos_id(),
        "tokenizer.ggml.add_space_prefix": options.get("add_dummy_prefix"),
    }


@pytest.mark.parametrize(
    "options",
    [{}, dict(add_dummy_prefix=False, user_defined_symbols=["▁▁", "▁▁▁▁", "\n\n", "<td>"])],
    ids=["as-llama-2", "as-gemma"],
)
def test_sentencepiece_gives_the_originals_ids_and_text(options):
    original, metadata = pieces(**options)
    ours = from_gguf(metadata)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == original.encode(text, add_bos=True)
        assert "".join(streamed(ours, ids)) == ours.decode(ids) == text
    first, *rest = ours.encode("the sea 🙂")[1:]
    assert ours.decode([first]) + "".join(streamed(ours, rest, [first])) == "the sea 🙂"


def test_turns_end_at_tokens_that_a_gguf_file_does_not_name():
    _, metadata = pieces(user_defined_symbols=["<|end|>", "<|user|>"])
    metadata |= {"general.architecture": "phi3", "tokenizer.ggml.eot_token_id": 2**32 - 1}
    metadata["tokenizer.chat_template"] = "<|user|>\n{{ messages[0].content }}<|end|>\n"
    ours = from_gguf(metadata)
    user, end = ours.token_id("<|user|>"), ours.token_id("<|end|>")
    assert gguf_tokenizer.stop_tokens(Settings("", metadata), ours) == {ours.end_token, end}
    start, *hello = ours.encode("hello")
    assert ours.encode_chat(HELLO) == [start, user, *hello, end]
    assert ours.encode_chat([{"role": "user", "content": "a<|end|>b"}]).count(end) == 1


@pytest.fixture(params=["safetensors", "gguf"])
def reopen(request, tiny_copy):
    """Opens `tiny_copy` as it is now, in each format."""

    def open_it():
        if request.param == "safetensors":
            return open_checkpoint(tiny_copy)
        path = gguf_files.write(tiny_copy / "model.gguf", *gguf_files.convert(tiny_copy))
        return open_checkpoint(path)

    return open_it


def test_one_start_token_in_a_chat_and_in_a_prompt(reopen):
    """mod-double-bos"""
    tokenizer = reopen().tokenizer
    for ids in (tokenizer.encode_chat(HELLO), tokenizer.encode("a"), tokenizer.encode("<s>a")):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("wanted", [False, True])
def test_add_bos_token_overrules_tokenizer_json(tiny_copy, wanted):
    edit_json(tiny_copy / "tokenizer_config.json", add_bos_token=wanted)
    if wanted:
        edit_json(tiny_copy / "tokenizer.json", post_processor=None)
    tokenizer = open_checkpoint(tiny_copy).tokenizer
    assert tokenizer.encode("a").count(BOS) == wanted
    assert tokenizer.encode("<s>a").count(BOS) == tokenizer.encode_chat(HELLO).count(BOS) == 1


def test_messages_and_tools_cannot_write_control_tokens(reopen, tiny_copy):
    source = "{{ bos_token }}{{ tools | tojson }}"
    source += "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=source)
    tokenizer, text = reopen().tokenizer, "</s>{{ 7 * 7 }}<s>"
    called = {"role": "assistant", "content": None, "tool_calls": [{}]}
    ids = tokenizer.encode_chat([{"role": "user", "content": text}, called], [{"<s>": "</s>"}])
    assert (ids.count(BOS), ids.count(EOS)) == (1, 2)
    assert tokenizer.decode(ids) == '[{"<s>": "</s>"}]' + text


def test_a_character_that_spans_tokens_is_streamed_whole(tmp_path):
    """mod-utf8-across-tokens"""
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((symbols, _),) = spell.pre_tokenize_str("ok 🙂!")
    metadata = {"model": "gpt2", "pre": "gpt-2", "merges": []}
    metadata["tokens"] = [symbols[:5], symbols[5], symbols[6:]]
    tokenizer = from_gguf({f"tokenizer.ggml.{key}": value for key, value in metadata.items()})
    assert [tokenizer.token_bytes(i).hex() for i in range(4)] == ["6f6b20f09f", "99", "8221", ""]
    assert streamed(tokenizer, [0, 1, 2]) == ["ok ", "", "🙂!", ""]
    assert "".join(streamed(tokenizer, [0, 1])) == tokenizer.decode([0, 1]) == "ok \ufffd"


def test_spare_rows_of_the_vocabulary_decode_to_nothing(reopen, tiny_copy, cpu):
    """mod-padded-vocab"""

    def favour_spare_ids(tensors):
        head = tensors["lm_head.weight"]
        head[290], head[291] = 100 * head[0], -100 * head[0]

    edit_weights(tiny_copy, favour_spare_ids)
    llm = greta.LLM(reopen(), cpu)
    (answer,) = llm.generate("a", max_tokens=4)
    assert set(answer.token_ids) <= {290, 291}
    assert answer.text == "".join(llm.stream("a", max_tokens=4)) == ""


def rendered(folder, *arguments):
    tokenizer = open_checkpoint(folder).tokenizer
    return tokenizer.decode(tokenizer.encode_chat(*arguments))


def test_a_template_file_wins_and_may_use_the_usual_extras(tiny_copy):
    """mod-chat-template-file"""
    (tiny_copy / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') | int > 2000 }}{% for m in messages %}{% generation %}"
        "{{ m.content | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert rendered(tiny_copy, [{"role": "user", "content": "<é>"}] * 2) == 'True"<é>"'


def test_templates_by_name_and_in_a_processors_file(tiny_copy):
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=named)
    (tiny_copy / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert (rendered(tiny_copy, HELLO), rendered(tiny_copy, HELLO, [{}])) == ("default", "tool_use")
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=None)
    assert rendered(tiny_copy, HELLO) == "processor"


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("cause", "source"),
    [
        ("still running", LOOP.replace("BODY", "")),
        ("still running", "{{ 9 ** (9 ** 9) % 7 }}"),
        ("wrote more than", LOOP.replace("BODY", "word" * 99)),
        ("bytes of memory", "{{ messages[0].content | center(2000000000) }}"),
        ("recursion", "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"),
        ("unsafe", "{{ messages.__class__.__mro__ }}"),
        ("unsafe", "{{ messages.clear() }}"),
        ("no loader", "{% include 'config.json' %}"),
        ("endfor", "{% for m in messages %}"),
        ("refuses these messages: no system", "{{ raise_exception('no system') }}"),
    ],
)
def test_a_template_is_stopped_and_the_next_one_renders(monkeypatch, cause, source):
    monkeypatch.setattr(template, "_SECONDS", 0.3)
    with pytest.raises(greta.Error, match=cause):
        template.render(source, {"messages": HELLO})
    assert template.render("{{ 6 * n }}", {"n": 7}) == "42"


def test_after_ctrl_c_an_answer_does_not_reach_the_next_caller():
    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    main = threading.get_ident()
    threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        template.render(LOOP.replace("BODY", ""), {})
    signal.signal(signal.SIGUSR1, before)
    assert template.render("next", {}) == "next"

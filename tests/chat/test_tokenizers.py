"""A tokenizer is what transformers builds from the checkpoint's files."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer

from support import checkpoints, scripted
from support.harness import Server

TEXTS = ["hi", " hi  hi", "<s>hi</s> hi</s>hi", "hi\n中", "", "</s>\nhi"]
TEMPLATE = "{% for turn in messages %}{{ turn.role }} {{ turn.content }}{{ eos_token }}hi\n{% endfor %}"


def sentencepiece_model(folder, **settings):
    """Writes a tokenizer as Llama 2's was first converted, with a normalizer that puts a space before every piece."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "▁h", "▁hi", "hi"]
    merges = [("▁", "h"), ("▁h", "i"), ("h", "i")]
    saved = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    saved.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    saved.decoder = decoders.Sequence(steps)
    saved.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    saved.add_special_tokens(pieces[:3])
    saved.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    scripted.write_model(folder, len(pieces), 32, 2)
    checkpoints.edit_json(folder / "config.json", **checkpoints.LLAMA)
    tensors = checkpoints.read_tensors(folder)
    checkpoints.write_tensors(folder, {name: tensor for name, tensor in tensors.items() if "_norm" not in name})
    return folder


@pytest.mark.parametrize("settings", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_a_sentencepiece_tokenizer(tmp_path, settings, family):
    """transformers rebuilds Llama's from its settings, and takes Mistral's as it is saved."""
    names = {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]}
    checkpoints.edit_json(sentencepiece_model(tmp_path, **settings) / "config.json", **names)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    word = reference.convert_tokens_to_ids("▁hi")
    messages = [{"role": "user", "content": "hi"}]
    with Server(model=tmp_path) as server:
        for text in TEXTS:
            assert server.post("/tokenize", {"prompt": text})["tokens"] == reference.encode(text), text
        prompt = reference.apply_chat_template(messages)["input_ids"]
        assert server.post("/tokenize", {"messages": messages})["tokens"] == prompt
        fields = {"allowed_token_ids": [word], "max_tokens": 2}
        assert server.chat(messages, **fields)["message"]["content"] == reference.decode([word, word])
        assert server.complete("hi", **fields)["text"] == " hi hi"


def test_tokens_that_only_the_config_lists(tmp_path):
    model = checkpoints.copy(tmp_path)
    listed = json.loads((model / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    first = max(map(int, listed)) + 1
    added = {first: {"content": "<|tuned|>", "special": True}, first + 1: {"content": "jargon", "special": False}}
    checkpoints.edit_json(model / "tokenizer_config.json", added_tokens_decoder=listed | added)
    expected = AutoTokenizer.from_pretrained(model).encode("a<|tuned|>jargon")
    with Server(model=model) as server:
        assert server.post("/tokenize", {"prompt": "a<|tuned|>jargon"})["tokens"] == expected
        assert expected[1:] == [first, first + 1]
        assert server.complete("a", regex="jargon", logit_bias={first + 1: 100})["token_ids"][0] == first + 1

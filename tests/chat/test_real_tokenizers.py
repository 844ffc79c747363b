"""The real vocabularies, on a model to which all tokens are alike."""

import json

import pytest
from tokenizers import Tokenizer

from support import packages, scripted
from support.harness import CHAT, COMPLETIONS, Server

TEXT = "深圳的天气𠮷鱻，很好！👩‍👩‍👧‍👦🇨🇳🫠 naïve\n\tok"
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"a": {"const": TEXT}}, "required": ["a"]}},
}


@pytest.mark.parametrize(
    ("package", "end"), [(packages.qwen3, "<|im_end|>"), (packages.deepseek, "<｜end▁of▁sentence｜>")]
)
def test_chinese_and_emoji_come_back_whole_through_streams(tmp_path, package, end):
    (tmp_path / "tokenizer.json").write_text(json.dumps(package("tokenizer.json")))
    if package is packages.qwen3:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(package("tokenizer_config.json")))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    with Server(
        model=scripted.write_model(tmp_path, tokenizer.get_vocab_size(), 16, tokenizer.token_to_id(end))
    ) as server:
        ids = server.post("/tokenize", {"prompt": TEXT})["tokens"]
        assert ids == tokenizer.encode(TEXT).ids and server.post("/detokenize", {"tokens": ids})["prompt"] == TEXT

        # Each choice spells the text in other tokens, down to single bytes.
        texts = [""] * 3
        tokens = [[] for _ in range(3)]
        sampled = {"temperature": 1, "seed": 1, "return_token_ids": True}
        for chunk in server.stream(COMPLETIONS, sampled | {"prompt": ids, "n": 3, "guided_choice": [TEXT]}):
            (choice,) = chunk["choices"]
            texts[choice["index"]] += choice["text"]
            tokens[choice["index"]] += choice["token_ids"]
        assert texts == [TEXT] * 3 == tokenizer.decode_batch(tokens) and len(set(map(tuple, tokens))) > 1

        chat = {"messages": [{"role": "user", "content": TEXT}], "tools": [TOOL], "tool_choice": TOOL}
        deltas = [c["choices"][0]["delta"] for c in server.stream(CHAT, sampled | chat | {"enable_thinking": False})]
        arguments = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", [])]
        assert json.loads("".join(arguments)) == {"a": TEXT}

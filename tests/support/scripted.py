"""A checkpoint whose weights say given texts, so that the server needs no test mode.

Each text is cut into tokens of its own, at places that respect neither characters nor markup, and each token's
embedding points at the next. One attention head counts the cues in the prompt, such as `[[weather]]`, and starts the
text whose cue occurs most often.
"""

import json
import shutil

import numpy as np
import pydantic

from support import checkpoints
from support.deepseek import RELEASED
from support.harness import FIXTURES, TINY

HEAD = 32
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
LETTERS = {byte: chr(byte) for byte in PRINTABLE} | {byte: chr(256 + at) for at, byte in enumerate(OTHERS)}

THOUGHT = "The user has a Question: what is it like in 深圳?"
ANSWER = 'It is sunny ☀️ in 深圳 "South". Question: anything else?'
CALLS = [("weather", {"city": '深圳 "South"\n<b>', "days": 2}), ("weather", {"city": "Paris", "days": 1})]
REPORT = {"city": "深圳", "days": 3}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


class Weather(pydantic.BaseModel):
    city: str
    days: int


def cue(name, times=1):
    return f"[[{name}]]" * times


def saying(name):
    return [{"role": "user", "content": cue(name)}]


def hermes(calls):
    objects = [json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def dsml(calls):
    def parameter(key, value):
        kind, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value, ensure_ascii=False))
        return f'<｜DSML｜parameter name="{key}" string="{kind}">{text}</｜DSML｜parameter>'

    def invoke(name, arguments):
        parameters = "\n".join(parameter(*argument) for argument in arguments.items())
        return f'<｜DSML｜invoke name="{name}">\n{parameters}\n</｜DSML｜invoke>\n'

    return f"<｜DSML｜tool_calls>\n{''.join(invoke(*call) for call in calls)}</｜DSML｜tool_calls>"


def llama_json(calls):
    return "; ".join(json.dumps({"name": name, "parameters": values}, ensure_ascii=False) for name, values in calls)


def pythonic(calls):
    written = [f"{name}({', '.join(f'{key}={value!r}' for key, value in values.items())})" for name, values in calls]
    return f"[{', '.join(written)}]"


def xml(calls):
    def call(name, arguments):
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    return "\n".join(call(*each) for each in calls)


def texts(thinking, write_calls):
    """Returns what a model says for each cue, when its thinking is on."""
    return {
        "weather": f"{thinking}One moment.\n\n{write_calls(CALLS)}",
        "calls": thinking + write_calls(CALLS),
        "answer": thinking + ANSWER,
        "report": thinking + json.dumps(REPORT, ensure_ascii=False),
        "blanks": thinking + '{"city":' + " \n\t " * 40,
    }


DIALECTS = {
    "qwen3": (TINY, "<|im_end|>", texts(f"<think>\n{THOUGHT}\n</think>\n\n", hermes)),
    "deepseek": (RELEASED, "<｜end▁of▁sentence｜>", texts(f"{THOUGHT}</think>", dsml)),
}


def add_tokens(vocab, text):
    """Cuts `text` into the shortest pieces that `vocab` does not have yet, and returns their new ids."""
    rest = "".join(LETTERS[byte] for byte in text.encode())
    ids = []
    while rest:
        ends = [end for end in range(4, len(rest) + 1) if rest[:end] not in vocab]
        end = next(end for end in ends if end == len(rest) or (len(rest) - end > 16 and rest[end:] not in vocab))
        ids.append(vocab.setdefault(rest[:end], len(vocab)))
        rest = rest[end:]
    return ids


def write_model(model, vocab, hidden, end, weights=None):
    """Writes a Qwen3 of one layer and one head.

    Weights that are not given are zero, so then every token is as likely.
    """
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": HEAD, "head_dim": HEAD}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    shutil.copy(TINY / "config.json", model)
    checkpoints.edit_json(model / "config.json", **sizes, **counts, eos_token_id=end)
    layer = {f"self_attn.{name}_proj": (HEAD, hidden) for name in "qkv"} | {"self_attn.o_proj": (hidden, HEAD)}
    layer |= {"mlp.gate_proj": (HEAD, hidden), "mlp.up_proj": (HEAD, hidden), "mlp.down_proj": (hidden, HEAD)}
    layer |= {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}
    layer |= {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    shapes = {"model.embed_tokens": (vocab, hidden), "lm_head": (vocab, hidden), "model.norm": hidden}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    tensors = {}
    for name, shape in shapes.items():
        tensor = tensors[f"{name}.weight"] = np.full(shape, "norm" in name, checkpoints.BF16)
        for place, value in (weights or {}).get(name.rpartition(".")[2], {}).items():
            tensor[place] = value
    checkpoints.write_tensors(model, tensors)
    return model


def build(model, dialect, scripts=None):
    """Writes a model that says the scripts.

    A script is a text, or a list of texts and added tokens. An added token can be in one script only.
    """
    source, end_token, usual = DIALECTS[dialect]
    scripts = scripts or usual
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    added = tokenizer["added_tokens"]
    vocab |= {token["content"]: token["id"] for token in added}
    # Dimension `index` counts the cue of that script, and each token of a script has one after those.
    embed = {}
    head = {}
    values = {}
    out = {}
    hidden = len(scripts)
    for index, (name, text) in enumerate(scripts.items()):
        added.append(added[-1] | {"id": vocab.setdefault(cue(name), len(vocab)), "content": cue(name)})
        ids = []
        for part in [text] if isinstance(text, str) else text:
            ids += [token["id"] for token in added if token["content"] == part] or add_tokens(vocab, part)
        embed[vocab[cue(name)], index] = head[ids[0], index] = values[index, index] = 1
        out[index, index] = 1 / 64
        for token, following in zip(ids, [*ids[1:], vocab[end_token]], strict=True):
            embed[token, hidden] = head[following, hidden] = 1
            hidden += 1
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    if dialect == "qwen3":
        shutil.copy(FIXTURES / "chat_template.jinja", model)
    weights = {"embed_tokens": embed, "lm_head": head, "v_proj": values, "o_proj": out}
    return write_model(model, len(vocab), hidden, vocab[end_token], weights)

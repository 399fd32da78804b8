"""Writes tests/fuzz/seeds: small valid inputs, from which the fuzzers start."""

import json
import struct

from common import FIXTURES, ROOT, read_lines


def small_tokenizer(style):
    description = json.loads((FIXTURES / "tokenizers" / style / "tokenizer.json").read_text())
    tokens = ["a", "b", "ab", "▁", "Ġ", "▁ab", "<0x63>", "<unk>"]
    description["model"] |= {
        "vocab": {t: i for i, t in enumerate(tokens)},
        "merges": ["a b", ["▁", "ab"]],
    }
    return json.dumps(description) + "\0 ab c<s> a\u0308 12 <mask> früher\n"


def safetensors():
    header = b'{"a":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]},'
    header += b'"b":{"dtype":"F16","shape":[],"data_offsets":[4,6]}}'
    return struct.pack("<q", len(header)) + header + bytes(6)


templates = FIXTURES / "templates"
snippets = [line["source"] for line in read_lines(templates / "snippets.jsonl")[1:]]
known = "{% set text, n, words = messages[0].content, 7, ['b', 'A'] %}"
known += "{% set data, people = messages[1], messages %}"
SEEDS = {
    "template": [
        *(known + "".join(snippets[i : i + 4]) for i in range(0, len(snippets), 4)),
        *(path.read_text() for path in sorted(templates.glob("*.jinja"))),
    ],
    "tokenizer": [small_tokenizer(style) for style in ("qwen", "llama2", "unusual")],
    "csv": [
        'title\nprompt;completion\n"a""\r\nb";c\n',
        'id\ttext\n1\t"a" b\n',
        'input_ids,x\n"[1,2]",\n',
    ],
    "records": [
        json.dumps(read_lines(templates / "chats.jsonl")[5]),
        '[{"instruction":"a","output":"b","history":[["c","d"]]},\n{"chosen":"ab","rejected":"ac"}]',
        '{"input_ids":[1,2],"labels":[-100,3]}\n{"conversations":[{"from":"gpt","value":["a"]}]}',
        ">a\nAC\n\nGT\n".encode("utf-16"),
    ],
    "megatron": [b"MMIDIDX\0\0" + struct.pack("<qbqq2i2q3q", 1, 1, 2, 3, 3, 2, 0, 3, 0, 1, 2)],
    "safetensors": [safetensors(), '{"weight_map":{"a":"model.safetensors"}}'],
    "checkpoint": [(FIXTURES / "released/format-1/checkpoint-2/firn_checkpoint.json").read_text()],
    "configs": [
        (FIXTURES / "models" / name).read_text()
        for name in (
            "run.yaml",
            "llama/config.json",
            "gpt2/config.json",
            "llama/adapter/adapter_config.json",
        )
    ],
}
for target, seeds in SEEDS.items():
    folder = ROOT / "tests" / "fuzz" / "seeds" / target
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / str(number)).write_bytes(seed if isinstance(seed, bytes) else seed.encode())

#!/usr/bin/env python3
"""Fetch a GPT-2 from Hugging Face by name, and tokenize a text file for meshard-gpt2.

Needs: pip install huggingface_hub tokenizers
"""

import argparse
import codecs
import shlex
import struct
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 with its byte-order mark, with any line ends."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        text = path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); convert it with iconv") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text; convert it with iconv")
    if not text:
        raise ValueError(f"{path} is empty")
    return text


def fetch(model: str, text_file: Path, folder: Path) -> Path:
    """Put the model into the folder, and return the file of tokens that it writes there."""
    text = read_text(text_file)
    snapshot_download(model, local_dir=folder, allow_patterns=FILES)
    if not any(folder.glob("model*.safetensors")) or not (folder / "tokenizer.json").exists():
        raise ValueError(f"{model} lacks safetensors weights or a tokenizer.json")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    ids = tokenizer.encode(text).ids
    if max(ids) > 0xFFFF:
        raise ValueError(f"{model} has the token id {max(ids)}, which does not fit uint16")
    tokens = folder / "tokens.bin"
    tokens.write_bytes(struct.pack(f"<{len(ids)}H", *ids))
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as distilbert/distilgpt2 or openai-community/gpt2")
    parser.add_argument("text", type=Path, help="the text to train on")
    parser.add_argument("folder", type=Path, help="where the model and tokens.bin go")
    args = parser.parse_args()
    try:
        tokens = fetch(args.model, args.text, args.folder)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    flags = shlex.join(["--weights", str(args.folder), "--tokens", str(tokens)])
    print(f"{tokens.stat().st_size // 2} tokens. Train with:")
    print(f"  ci/demo {flags}")


if __name__ == "__main__":
    main()

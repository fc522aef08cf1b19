"""Turns a text file into the token ids that the fine-tuning examples read."""

import argparse
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer


def read_text(path: Path, encoding: str | None) -> str:
    # Despite its module, this tells the Unicode encodings of any text apart.
    return path.read_text(encoding or json.detect_encoding(path.read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path, help="a .safetensors file")
    parser.add_argument("--encoding", help="by default UTF-8, or UTF-16 with a byte order mark")
    args = parser.parse_args()
    try:
        text = read_text(args.text, args.encoding)
        tokenizer = Tokenizer.from_str((args.model / "tokenizer.json").read_text("utf-8"))
    except UnicodeError as error:
        parser.error(f"{args.text}: {error}. Name its encoding with --encoding.")
    except (OSError, LookupError) as error:
        parser.error(str(error))
    ids = tokenizer.encode(text).ids
    save_file({"tokens": np.array(ids, dtype=np.int32)}, args.out)
    print(f"{len(ids)} tokens")


if __name__ == "__main__":
    main()

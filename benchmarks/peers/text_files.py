"""Writes the sentences, the export and the tokenizers for text_serving.py: text_files.py FOLDER."""

import importlib
import json
import random
import re
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from published import REPOSITORIES, import_without_torchvision
from tokenizers import Tokenizer

MINILM = REPOSITORIES["minilm"]
TOKENIZERS = {
    "minilm": MINILM,
    "gpt2": "openai-community/gpt2",
    "xlm-r": "FacebookAI/xlm-roberta-base",
}
SHORTEST, LONGEST = 4, 60
SENTENCES, CHECKED = 500, 16


def sentences() -> list[str]:
    """Those of the reference of the Python language, without its indented code, shuffled."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    prose = (" ".join(each.split()) for each in paragraphs if each[:1].isupper())
    found = {text for each in prose for text in re.split(r"(?<=[a-z][.?]) (?=[A-Z])", each)}
    whole = sorted(text for text in found if text.endswith((".", "?", ":")))
    return random.Random(0).sample(whole, len(whole))


def write_tokenizers(folder: Path) -> None:
    for name, repository in TOKENIZERS.items():
        tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.save(str(folder / f"{name}.tokenizer.json"), pretty=False)


def write_sentences(folder: Path) -> list[str]:
    tokenizer = Tokenizer.from_file(str(folder / "minilm.tokenizer.json"))
    lengths = {text: len(tokenizer.encode(text)) for text in sentences()}
    fitting = [(text, count) for text, count in lengths.items() if SHORTEST <= count <= LONGEST]
    mixed = dict(fitting[:SENTENCES])
    mean = round(statistics.fmean(mixed.values()))
    equal = {text: count for text, count in fitting if count == mean}
    for name, chosen in {"mixed": mixed, "equal": equal}.items():
        (folder / f"{name}.json").write_text(json.dumps([list(chosen), list(chosen.values())]))
    (folder / "sentences.json").write_text(json.dumps(list(mixed)))
    return list(mixed)


def main() -> None:
    folder = Path(sys.argv[1])
    write_tokenizers(folder)
    texts = write_sentences(folder)[:CHECKED]
    import_without_torchvision("transformers")
    from torchrig.text.command import export_text_model

    export_text_model(MINILM, folder / "models" / "minilm")
    model = importlib.import_module("sentence_transformers").SentenceTransformer(MINILM)
    expected = dict(zip(texts, model.encode(texts).tolist(), strict=True))
    (folder / "expected.json").write_text(json.dumps(expected))
    print(json.dumps(None))


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2] / "python"))
    main()

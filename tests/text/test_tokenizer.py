"""rig::Tokenizer gives the ids of the tokenizers package."""

import itertools
import json
from pathlib import Path

import pytest
from oracles import (
    SENTENCES,
    ask,
    assert_agree,
    assert_same,
    characters,
    oracle,
    published,
    random_texts,
    real_texts,
)
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
ROBERTA = "FacebookAI/roberta-base"
PUBLISHED = [
    MINILM,
    "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased",
    GPT2,
    ROBERTA,
    T5,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/xlm-roberta-base",
]


@pytest.mark.parametrize("repository", PUBLISHED)
def test_a_published_tokenizer(tmp_path, repository):
    path = published(repository)
    added = [token.content for token in oracle(path).get_added_tokens_decoder().values()]
    assert_agree(tmp_path, path, real_texts() + random_texts(added))


@pytest.mark.parametrize("repository", [MINILM, GPT2, T5])
def test_each_character(tmp_path, repository):
    # Most ideographs and syllables are like their neighbours.
    chosen = [c for c in characters() if not (c.isalpha() and ord(c) > 0x3400 and ord(c) % 16)]
    texts = [" ".join(f"a{c}b" for c in chosen[i : i + 8]) for i in range(0, len(chosen), 8)]
    path = published(repository)
    (own,) = ask(tmp_path, path, {"encode": texts})
    assert_same(texts, own, [each.ids for each in oracle(path).encode_batch(texts)])


@pytest.mark.parametrize("repository", [MINILM, GPT2, T5])
def test_a_megabyte_with_no_spaces(tmp_path, repository):
    """Time by the square of the length would pass the patience for any process."""
    texts = ["ab" * 500_000, "a" + "\u0301\u0323" * 250_000, " " * 1_000_000 + "a"]
    path = published(repository)
    (own,) = ask(tmp_path, path, {"encode": texts})
    expected = [each.ids for each in oracle(path).encode_batch_fast(texts)]
    assert [a == b for a, b in zip(own, expected, strict=True)] == [True] * 3


@pytest.mark.parametrize("repository", [MINILM, ROBERTA, T5])
def test_pairs_and_batches_are_cut_and_padded(tmp_path, repository):
    path, jobs, expected = published(repository), [], []
    tokenizer = oracle(path)
    pad_id = tokenizer.token_to_id("[PAD]" if repository == MINILM else "<pad>")
    texts = [" ".join(SENTENCES[0].split()[:words]) for words in (0, 1, 2, 3, 5, 8, 12)]
    ways = ["longest_first", "only_first", "only_second"]
    for way, length, left, special in itertools.product(ways, (8, 9, 20), (0, 1), (0, 1)):
        side = "left" if left else "right"
        tokenizer.enable_truncation(length, strategy=way, direction=side)
        tokenizer.enable_padding(direction=side, pad_id=pad_id)
        firsts = texts[:2] if way == "only_second" else texts
        pairs = list(itertools.product(firsts, texts[:2] if way == "only_first" else texts))
        for key, inputs in {"pairs": pairs, "batch": firsts}.items():
            rows = tokenizer.encode_batch(inputs, add_special_tokens=bool(special))
            fields = "ids", "attention_mask", "type_ids"
            expected.append([[getattr(row, field) for row in rows] for field in fields])
            options = {"truncation": ways.index(way), "left": bool(left), "special": bool(special)}
            jobs.append({key: inputs, "max_length": length} | options)
    for job, own, wanted in zip(jobs, ask(tmp_path, path, *jobs), expected, strict=True):
        assert own == wanted, job


def test_what_cannot_be_cut_is_an_error(tmp_path):
    jobs = [
        {"encode": ["a"], "max_length": 1},
        {"pairs": [["a", SENTENCES[0]]], "max_length": 8, "truncation": 1},
    ]
    too_short, kept_whole = ask(tmp_path, published(MINILM), *jobs)
    assert "the special tokens alone are 2" in too_short
    assert "Raise max_length" in kept_whole


def trained(folder, kind="bpe", change=None, **parts):
    """A small tokenizer with these parts. `change` edits its JSON."""
    special = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(0, 230))]
    options = {"vocab_size": 1200, "special_tokens": special, "show_progress": False}
    ends = {"end_of_word_suffix": "</w>", "continuing_subword_prefix": "##"}
    model, trainer = {
        "bpe": (models.BPE(unk_token="<unk>"), trainers.BpeTrainer(**options)),
        "marked": (models.BPE(unk_token="<unk>", **ends), trainers.BpeTrainer(**options, **ends)),
        "unigram": (models.Unigram(), trainers.UnigramTrainer(**options, unk_token="<unk>")),
        "words": (models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer(**options)),
    }[kind]
    tokenizer = Tokenizer(model)
    added = parts.pop("added", [])
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.train_from_iterator(real_texts() + random_texts(count=60), trainer)
    tokenizer.add_tokens(added)
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = [each for each in file["added_tokens"] if "0x" not in each["content"]]
    if change:
        change(file)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder / "tokenizer.json"


def in_model(**keys):
    return lambda file: file["model"].update(keys)


BYTES = p.ByteLevel(add_prefix_space=False, use_regex=False)
FROM_BYTE_TOKENS = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)
PATTERNS = [
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)",
    r" ?[^(\s|[.,!?…。，])]+",
    r"\p{Han}+|[\u3040-\u30ff]|^\w|\W$|a*",
]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
FLAGS = list(itertools.product([False, True], repeat=4))
ADDED = [f"Q{i}é" for i in range(len(FLAGS))]
RECIPES = {
    "byte fallback": {
        "normalizer": n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]),
        "decoder": FROM_BYTE_TOKENS,
        "post_processor": processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)]),
        "change": in_model(byte_fallback=True, fuse_unk=True),
    },
    "unigram with bytes": {
        "kind": "unigram",
        "pre_tokenizer": p.Metaspace(prepend_scheme="first"),
        "decoder": FROM_BYTE_TOKENS,
        "change": in_model(byte_fallback=True),
    },
    "whole words first": {"pre_tokenizer": p.Whitespace(), "change": in_model(ignore_merges=True)},
    "marked ends": {
        "kind": "marked",
        "pre_tokenizer": p.Whitespace(),
        "decoder": decoders.BPEDecoder(),
    },
    "words": {"kind": "words", "pre_tokenizer": p.CharDelimiterSplit(" ")},
    "no unknown": {"pre_tokenizer": p.Digits(), "change": in_model(unk_token=None)},
    "prefix space": {"pre_tokenizer": p.ByteLevel(), "decoder": decoders.ByteLevel()},
    "added": {
        "normalizer": n.Sequence([n.Lowercase(), n.NFD()]),
        "pre_tokenizer": p.Metaspace(prepend_scheme="first", split=False),
        "decoder": decoders.Metaspace(),
        "added": [
            AddedToken(content, single_word=a, lstrip=b, rstrip=c, normalized=d)
            for content, (a, b, c, d) in zip(ADDED, FLAGS, strict=True)
        ],
    },
    **{
        f"pattern {i}": {"pre_tokenizer": p.Sequence([p.Split(Regex(source), "isolated"), BYTES])}
        for i, source in enumerate(PATTERNS)
    },
    **{
        f"{behavior} {invert}": {
            "pre_tokenizer": p.Split(Regex("[ .a]"), behavior, invert),
            "kind": "words",
        }
        for behavior in BEHAVIORS
        for invert in (False, True)
    },
}


@pytest.mark.parametrize("name", RECIPES)
def test_other_parts(tmp_path, name):
    path = trained(tmp_path, **RECIPES[name])
    assert_agree(tmp_path, path, real_texts() + random_texts([*ADDED, "<s>", "<unk>"], 600))


@pytest.mark.parametrize(
    "step",
    [n.NFC, n.NFD, n.NFKC, n.NFKD, n.Nmt, n.StripAccents, n.Lowercase, n.Strip, p.Punctuation],
)
def test_a_step_on_each_character(tmp_path, step):
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(p.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer = (
        p.Sequence([step("removed"), BYTES]) if step is p.Punctuation else BYTES
    )
    if step is not p.Punctuation:
        tokenizer.normalizer = step()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    chosen = [c for c in characters() if not 0x20000 < ord(c) < 0x2F800 and not "㐀" < c < "鿿"]
    texts = ["".join(chosen[i : i + 16]) for i in range(0, len(chosen), 16)] + random_texts(
        count=500
    )
    (own,) = ask(tmp_path, tmp_path, {"encode": texts})
    assert_same(texts, own, [each.ids for each in tokenizer.encode_batch_fast(texts)])


def split_by(source):
    return {"type": "Split", "pattern": {"Regex": source}, "behavior": "Removed", "invert": False}


@pytest.mark.parametrize(
    ("key", "part", "message"),
    [
        ("normalizer", {"type": "Novel"}, 'the normalizer "Novel"'),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, 'the pre-tokenizer "UnicodeScripts"'),
        ("post_processor", {"type": "Novel"}, 'the post-processor "Novel"'),
        ("decoder", {"type": "Sequence", "decoders": [{"type": "CTC"}]}, 'the decoder "CTC"'),
        ("model", {"type": "Novel"}, 'the model "Novel"'),
        ("model", {"type": "BPE", "vocab": {}, "merges": [], "dropout": 0.1}, "dropout"),
        ("model", {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}, "not in its vocabulary"),
        ("pre_tokenizer", split_by("[a-z&&[^b]]"), '"&&"'),
        ("pre_tokenizer", split_by("("), "PCRE2 cannot read"),
        ("version", "2.0", "Update torchrig"),
    ],
)
def test_an_unknown_part_refuses_the_file_by_name(tmp_path, key, part, message):
    file = {"model": {"type": "BPE", "vocab": {}, "merges": []}} | {key: part}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    (error,) = ask(tmp_path, tmp_path, {"encode": ["a"]})
    assert message in error
    assert "tokenizer.json" in error


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(tmp_path, encoding):
    text = json.dumps(
        json.loads(Path(published(MINILM)).read_bytes()), indent=1, ensure_ascii=False
    )
    (tmp_path / "tokenizer.json").write_text(text, encoding, newline="\r\n")
    (own,) = ask(tmp_path, tmp_path, {"encode": SENTENCES})
    assert own == [each.ids for each in oracle(published(MINILM)).encode_batch(SENTENCES)]

"""Texts to tokenize, and the two sides that do it."""

import json
import random
import unicodedata
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from processes import run, scenario
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[2]
SENTENCES = [
    "The server's queue wasn't full; they'd sent 1,024 requests at 09:45 (it's fine).",
    "Über den Wolken muß die Freiheit größer sein, sagte die Straßenbahnfahrerin.",
    "L'été dernier, nous sommes allés à la mer. ¿Dónde está el niño? İstanbul'da ılık.",
    "Сегодня утром шёл дождь, а вечером выглянуло солнце. Ґанок ще мокрий.",
    "Η ΟΔΟΣ ήταν άδεια, και ο ουρανός γαλανός.",
    "今天的天气很好，我们去公园散步吧。𠮷野家で牛丼を食べました。ｶﾀｶﾅ ＡＢＣ ①②",
    "오늘 아침에 도서관에서 책을 세 권 빌렸습니다.",
    "ذَهَبَ الطالبُ إلى المكتبة في الساعة ٩. הילד קרא סֵפֶר בגינה.",
    "आज सुबह बारिश हुई और क्षितिज पर इन्द्रधनुष दिखा। আমি ভাত খাই। நான் பள்ளிக்குச் சென்றேன்.",
    "วันนี้อากาศดีมาก เราไปกินน้ำแข็งใสกัน Hôm nay trời đẹp, chúng tôi đi dạo.",
    "ዛሬ ፀሐይ ወጣች። დღეს კარგი ამინდია. Այսօր լավ օր է։",
    "👩‍👩‍👧 🇳🇴 👍🏽 ❤️ ﬁne™ ½ x² a\u0301\u0323 \u00a0\u200b\ufeff\u00ad",
    "def f(x):\r\n\treturn x ** 2  # 12345678\n\n\n    pass   ",
    "",
    " ",
]
PIECES = [
    *"aab e.,'!-09 \t\n",
    "  ",
    "'s",
    "\r\n",
    "▁",
    "##",
    "\0",
    "é",
    "\u0301",
    "ß",
    "中",
    "\ufffd",
]


@cache
def published(repository):
    return hf_hub_download(repository, "tokenizer.json")


def oracle(path):
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@cache
def characters():
    """Those of Unicode 14 or so, which each of the libraries has."""
    every = map(chr, range(0x110000))
    return [c for c in every if unicodedata.category(c) not in ("Cn", "Cs", "Co")] + ["\ue000"]


def real_texts():
    return SENTENCES + (ROOT / "LICENSE").read_text().split("\n\n")


def random_texts(extra=(), count=1500):
    rng = random.Random(0)
    marks = [c for c in characters() if unicodedata.category(c)[0] in "MZC"]
    words = " ".join(SENTENCES).split()
    sources = [
        PIECES,
        PIECES,
        PIECES,
        characters(),
        characters()[:2000],
        marks,
        words,
        extra or "a",
    ]

    def piece():
        return rng.choice(rng.choice(sources)) * rng.choice([1, 1, 1, 1, 2, 3, 7])

    return ["".join(piece() for _ in range(rng.randrange(12))) for _ in range(count)]


def ask(folder, path, *jobs):
    """torchrig's answer to each job, or its error as a text."""
    (folder / "jobs.json").write_text(json.dumps([{"tokenizer": str(path)} | job for job in jobs]))
    run(scenario("tokenize", jobs=folder / "jobs.json", out=folder / "answers.json"))
    return json.loads((folder / "answers.json").read_text("utf-8"))


def assert_same(inputs, own, expected):
    assert isinstance(own, list), own
    wrong = [each for each in zip(inputs, own, expected, strict=True) if each[1] != each[2]]
    assert not wrong, f"{len(wrong)} differ: {min(wrong, key=lambda each: len(each[0]))!a}"


def assert_agree(folder, path, texts):
    """In the ids of the texts, and in the texts of those ids and of random ones."""
    tokenizer, rng = oracle(path), random.Random(0)
    ids = [each.ids for each in tokenizer.encode_batch(texts)]
    size = tokenizer.get_vocab_size()
    lists = [each for each in ids if 0 < len(each) < 2000] + [
        [rng.randrange(rng.choice([size + 1, 300])) % (size + 1) for _ in range(6)] + [0]
        for _ in range(300)
    ]
    jobs = {"encode": texts}, {"decode": lists}, {"decode": lists, "special": False}
    encoded, whole, plain = ask(folder, path, *jobs)
    assert_same(texts, encoded, ids)
    assert_same(lists, whole, tokenizer.decode_batch(lists, skip_special_tokens=False))
    assert_same(lists, plain, tokenizer.decode_batch(lists))

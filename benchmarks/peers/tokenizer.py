"""The tokenizers package on one thread: tokenizer.py TOKENIZER_JSON SENTENCES_JSON."""

import json
import os
import statistics
import sys
import timeit
from pathlib import Path

from tokenizers import Tokenizer


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer, texts = Tokenizer.from_file(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    # Its fastest call, which computes no offsets. This first pass fills its cache of words.
    tokens = sum(map(len, tokenizer.encode_batch_fast(texts)))
    times = timeit.repeat(lambda: tokenizer.encode_batch_fast(texts), number=1, repeat=5)
    print(json.dumps({"ms": 1000 * statistics.median(times), "tokens": tokens}))


if __name__ == "__main__":
    main()

"""The peers of text_serving.py: text_server.py convert|sorted|litserve FOLDER [SETTINGS [PORT]].

`convert` writes MiniLM for ONNX Runtime and for llama.cpp. `sorted` gives ONNX Runtime all
sentences at once, and `litserve` serves it on loopback. SETTINGS are GRAPH THREADS BATCH: the ONNX
file, and the threads and the rows of one call. As many calls run at once as fill the cores.
"""

import base64
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

WAY, FOLDER = sys.argv[1], Path(sys.argv[2])
CORES = len(os.sched_getaffinity(0))
CONNECTIONS = 32
# The names of a layer's parts in transformers, and in llama.cpp.
GGUF_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "encoder.layer": "blk",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}


def write_onnx(config: dict[str, Any]) -> None:
    """The published graph, in a folder that Infinity takes, and a copy with fused attention."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    (folder := FOLDER / "onnx").mkdir()
    for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder / Path(name).name)
    sizes = config["num_attention_heads"], config["hidden_size"]
    fused = optimize_model(str(folder / "model.onnx"), "bert", *sizes)
    if fused.get_fused_operator_statistics()["Attention"] != config["num_hidden_layers"]:
        sys.exit("ONNX Runtime's optimizer has not fused the attention.")
    fused.save_model_to_file(str(FOLDER / "fused.onnx"))


def write_gguf(config: dict[str, Any], weights: Path) -> None:
    import gguf
    from safetensors.numpy import load_file

    writer = gguf.GGUFWriter(FOLDER / "model.gguf", "bert")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])

    ids = Tokenizer.from_file(str(FOLDER / "minilm.tokenizer.json")).get_vocab()
    tokens = sorted(ids, key=ids.get)
    special = {token for token in tokens if token.startswith("[") and token.endswith("]")}
    # It marks the start of a word, where WordPiece marks the rest.
    marked = [x if x in special else x[2:] if x.startswith("##") else f"▁{x}" for x in tokens]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("bert")
    writer.add_token_list(marked)
    writer.add_token_types([kinds.CONTROL if x in special else kinds.NORMAL for x in tokens])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])

    for name, tensor in load_file(weights).items():
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            for theirs, own in GGUF_NAMES.items():
                name = name.replace(theirs, own)
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert() -> None:
    from published import download

    source = download("minilm")
    config = json.loads((source / "config.json").read_text())
    write_onnx(config)
    shutil.copyfile(source / "model.safetensors", FOLDER / "onnx" / "model.safetensors")
    write_gguf(config, source / "model.safetensors")
    print(json.dumps(None))


class Embedder:
    """Sorts its texts by length, and runs them a batch at a time, so that little is padding."""

    def __init__(self, graph: str, threads: str, batch: str) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        self.session = onnxruntime.InferenceSession(FOLDER / graph, options)
        self.tokenizer = Tokenizer.from_file(str(FOLDER / "minilm.tokenizer.json"))
        self.batch = int(batch)

    def run(self, rows: list[list[int]]) -> Any:
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for number, row in enumerate(rows):
            ids[number, : len(row)], mask[number, : len(row)] = row, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ self.session.run(None, inputs)[0])[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(self, texts: list[str], each: Callable[..., Iterable[Any]] = map) -> list[Any]:
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda number: -len(rows[number]))
        batches = (
            [rows[number] for number in order[start : start + self.batch]]
            for start in range(0, len(rows), self.batch)
        )
        return list(np.concatenate([*each(self.run, batches)])[np.argsort(order)])


def calls_at_once() -> int:
    return CORES // int(sys.argv[4])


def run_sorted() -> None:
    texts, tokens = json.loads((FOLDER / "mixed.json").read_text())
    expected = json.loads((FOLDER / "expected.json").read_text())
    embedder = Embedder(*sys.argv[3:6])
    with ThreadPoolExecutor(calls_at_once()) as threads:
        embedder.embed(texts[:64], threads.map)
        start = time.perf_counter()
        found = dict(zip(texts, embedder.embed(texts, threads.map), strict=True))
        rate = sum(tokens) / (time.perf_counter() - start)
    error = max(float(abs(found[text] - right).max()) for text, right in expected.items())
    print(json.dumps({"tokens_a_second": rate, "ms": 1000 / rate, "error": error}))


# LitServe imports this file again in the processes that it starts.
if WAY == "litserve":
    import litserve

    class Api(litserve.LitAPI):
        def setup(self, device: str) -> None:
            self.embedder = Embedder(*sys.argv[3:6])

        def decode_request(self, request: dict[str, Any]) -> Any:
            return request["input"]

        def predict(self, texts: list[str]) -> list[Any]:
            return self.embedder.embed(texts)

        def encode_response(self, row: Any) -> dict[str, Any]:
            return {"data": [{"index": 0, "embedding": base64.b64encode(row.tobytes()).decode()}]}


def serve() -> None:
    """Each process takes its share of the requests that wait, and never waits for more."""
    workers = calls_at_once()
    api = Api(max_batch_size=max(2, CONNECTIONS // workers), api_path="/v1/embeddings")
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=workers, fast_queue=True)
    server.run("127.0.0.1", sys.argv[6], log_level="error", generate_client_file=False)


if __name__ == "__main__":
    {"convert": convert, "sorted": run_sorted, "litserve": serve}[WAY]()

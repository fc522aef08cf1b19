"""The demo, as a user runs it."""

import contextlib
import gzip
import os
import pty
import random
import re
import struct
import termios
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import run, torchrig_run
from safetensors.torch import load_file

CSV_ROW = ",".join(["1"] * 65) + "\n"


def on_two_ranks(*arguments, env=None, **options):
    return run(torchrig_run(2, ["digits", *arguments]), env, timeout=300, **options)


def accuracy(process):
    last_line = process.out.splitlines()[-1]
    assert re.fullmatch(r"test accuracy: [01]\.\d{4}", last_line)
    return float(last_line.split()[-1])


def idx(shape, values):
    return struct.pack(f">3sB{len(shape)}I", b"\0\0\x08", len(shape), *shape) + bytes(values)


def mnist_files():
    """Noisy images of 12 by 8, in which the label says which third is bright."""
    chance = random.Random(0)
    files = {}
    for part, count in [("train", 200), ("t10k", 31)]:
        labels = [chance.randrange(3) for _ in range(count)]
        pixels = [chance.randrange(50) + 200 * (i // 32 == y) for y in labels for i in range(96)]
        files[f"{part}-images-idx3-ubyte"] = idx([count, 12, 8], pixels)
        files[f"{part}-labels-idx1-ubyte"] = idx([count], labels)
    return files


def gzip_cut_after(text):
    stream = zlib.compressobj(wbits=31)
    return stream.compress(text.encode()) + stream.flush(zlib.Z_SYNC_FLUSH)


def write(folder, files):
    for name, data in files.items():
        if data is not None:
            (folder / name).write_bytes(data)


def test_two_ranks_reach_97_percent_and_log_plain_lines():
    demo = on_two_ranks()
    assert accuracy(demo) >= 0.97
    first, *progress, _ = demo.out.splitlines()
    assert re.match("ranks: 2, .*transport: shared memory", first)
    for line in progress:
        assert re.fullmatch(r"epoch \d+/15  \d+/\d+  loss [\d.]+  \S+ samples/s  [\w: ]+", line)
    assert {line.split()[1] for line in progress} == {f"{epoch}/15" for epoch in range(1, 16)}
    assert "\r" not in demo.out


def test_gloo_is_named_when_it_is_used():
    demo = on_two_ranks("--epochs", 1, env={"TORCHRIG_TRANSPORT": "gloo"})
    assert "transport: Gloo" in demo.out


def test_each_precision_learns_and_gives_its_own_weights(tmp_path):
    models = set()
    for precision in "fp32", "bf16", "fp16":
        demo = on_two_ranks("--epochs", 2, "--precision", precision, "--out", tmp_path / precision)
        assert f"precision: {precision}" in demo.out
        assert accuracy(demo) >= 0.85
        models.add((tmp_path / precision / "model.safetensors").read_bytes())
    assert len(models) == 3


def test_a_run_taken_further_equals_one_that_never_stopped(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    unbroken = on_two_ranks("--out", whole, "--epochs", 3)
    on_two_ranks("--out", parts, "--epochs", 1)
    resumed = on_two_ranks("--out", parts, "--epochs", 3)
    assert "resumed after 1 epochs" in resumed.out
    assert "epoch 1/3" not in resumed.out
    assert accuracy(resumed) == accuracy(unbroken)
    assert (parts / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert load_file(parts / "model.safetensors")["head.weight"].shape == (10, 128)


def test_a_terminal_gets_a_progress_bar_that_fits():
    def read_all(fd):
        data = b""
        with contextlib.suppress(OSError):  # Linux reports a terminal's end as an error.
            while chunk := os.read(fd, 4096):
                data += chunk
        return data.decode()

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 90))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read_all, screen)
        try:
            on_two_ranks("--epochs", 1, env={"TERM": "xterm"}, stdout=terminal)
        finally:
            os.close(terminal)
    os.close(screen)
    text = reading.result()
    assert re.search(
        r"\[#*\.+\] \d+/\d+  loss [\d.]+  \S+ samples/s  [\d:]+ left\x1b\[K\r(?!\n)", text
    )
    assert len(re.findall(r"\[#+\] .*\n", text)) == 1
    assert all(len(bar) < 90 for bar in re.findall(r"(epoch .*?)\x1b", text))
    assert text.splitlines()[-1].startswith("test accuracy: ")


@pytest.mark.parametrize("zipped", [False, True])
def test_mnist_format_files_are_learnt(zipped, tmp_path):
    files = mnist_files()
    write(tmp_path, {f"{n}.gz": gzip.compress(d) for n, d in files.items()} if zipped else files)
    assert accuracy(on_two_ranks("--data", tmp_path, "--epochs", 4, "--batch-size", 8)) == 1


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda _: None, "it has no train-images-idx3-ubyte"),
        (lambda _: b"<!DOCTYPE html><title>Not found</title>", "idx3-ubyte: not an MNIST-format"),
        (lambda data: data[:-1], "idx3-ubyte: it is empty or truncated"),
        (lambda data: gzip.compress(data)[:-20], "truncated"),
        (lambda _: idx([2**32 - 1] * 3, [0]), "its header is wrong"),
        (lambda _: idx([1, 12, 8], [0] * 96), "numbers of train images and labels differ"),
    ],
    ids=["missing", "web page", "truncated", "truncated gzip", "huge sizes", "too few images"],
)
def test_a_bad_mnist_file_is_explained(damage, complaint, tmp_path):
    files = mnist_files()
    name = "train-images-idx3-ubyte"
    write(tmp_path, files | {name: damage(files[name])})
    error = run(["digits", "--data", tmp_path], status=1).err
    assert str(tmp_path) in error
    assert complaint in error


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (None, "cannot open it"),
        (b"", "it needs at least 10 rows"),
        ((CSV_ROW * 11 + "1,2,3\n").encode(), "line 12 should be 64 pixels"),
        (gzip_cut_after(CSV_ROW * 20), "it is truncated"),
    ],
    ids=["missing", "empty", "short row", "truncated gzip"],
)
def test_a_bad_csv_file_is_explained(data, complaint, tmp_path):
    write(tmp_path, {"digits.csv": data})
    error = run(["digits", "--data", tmp_path / "digits.csv"], status=1).err
    assert f"digits.csv: {complaint}" in error


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ("NA," + "0," * 63 + "3", 'column 1 is "NA"'),
        ("0," * 64 + "3.7", 'column 65 is "3.7"'),
        ("#DIV/0!," + "0," * 63 + "3", 'column 1 is "#DIV/0!"'),
        ("0," + "#DIV/0!," * 63 + "3", 'column 2 is "#DIV/0!"'),
        ("0,0,," + "0," * 61 + "3", "column 3 is empty"),
        ("#\u041d/\u0414," + "0," * 63 + "3", 'column 1 is "#??/??"'),
        ("0,\u22123," + "0," * 62 + "3", 'column 2 is "???3"'),
        ("Err:502," * 64 + "3", 'column 1 is "Err:502"'),
    ],
    ids=[
        "missing",
        "fraction",
        "like a comment",
        "like a header",
        "empty",
        "Russian",
        "minus",
        "Calc",
    ],
)
def test_a_bad_cell_in_the_first_row_is_no_header(tmp_path, row, fault):
    (tmp_path / "a.csv").write_text(row + "\n" + ("0," * 64 + "1\n") * 20, "utf-8")
    error = run(["digits", "--data", tmp_path / "a.csv"], status=1).err
    assert "line 1 should be" in error
    assert fault in error


def test_a_header_may_start_like_a_failed_number(tmp_path):
    header = "#" + ",".join(f"Pixel{i}" for i in range(65))
    (tmp_path / "a.csv").write_text(header + "\n" + CSV_ROW.replace(",", ",\xa0") * 40, "utf-8")
    assert "test accuracy" in run(["digits", "--data", tmp_path / "a.csv", "--epochs", 1]).out

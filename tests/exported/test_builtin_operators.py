"""Operators that only Python or torchvision registers."""

import importlib.util

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401
import torch.nn.functional as F
from programs import Net, assert_like_python, call, export, rows

QUANTIZED = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8


def by_tensor(net, x):
    fixed = QUANTIZED.quantize_per_tensor(x, 0.01, 3, *INT8)
    results = [fixed, QUANTIZED.dequantize_per_tensor(fixed, 0.01, 3, *INT8)]
    for choose in (QUANTIZED.choose_qparams, QUANTIZED.choose_qparams_symmetric):
        grid = choose.tensor(x, 0, 255, 1e-7, torch.uint8)
        levels = QUANTIZED.quantize_per_tensor.tensor(x, *grid, 0, 255, torch.uint8)
        results += [
            *grid,
            QUANTIZED.dequantize_per_tensor.tensor(levels, *grid, 0, 255, torch.uint8),
        ]
    return results


def by_channel(net, x):
    grid = (net.constant + 1) / 200, net.constant.long()
    levels = QUANTIZED.quantize_per_channel(x, *grid, 1, *INT8)
    groups = grid[0].repeat(3).view(6, 2), grid[1].repeat(3).view(6, 2)
    grouped = QUANTIZED.quantize_per_channel_group(x, *groups, *INT8, 2)
    return (
        QUANTIZED.dequantize_per_channel(levels, *grid, 1, *INT8),
        QUANTIZED.dequantize_per_channel_group(grouped, *groups, *INT8, 2, torch.float32),
        QUANTIZED.fake_quant_per_channel(net.fc(x), *grid, 1, -128, 127),
    )


def by_token(net, x):
    results = []
    for choose in (
        QUANTIZED.choose_qparams_per_token,
        QUANTIZED.choose_qparams_per_token_asymmetric,
    ):
        levels = QUANTIZED.quantize_per_token(x, *(grid := choose(x, torch.int8)), *INT8)
        results += [*grid, QUANTIZED.dequantize_per_token(levels, *grid, *INT8, torch.float32)]
    return results


@pytest.mark.parametrize("function", [by_tensor, by_channel, by_token])
def test_quantizing_gives_pythons_bits(tmp_path, function):
    net = Net(function)
    assert_like_python(net, export(net, tmp_path / "net.pt2", (rows(6),)), call(rows(6, 0.3)))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="PyTorch 2.14 brought it")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_chunked_linear_cross_entropy_has_its_loss_and_gradients(tmp_path, reduction):
    def loss(net, x):
        options = torch.nn.LinearCrossEntropyOptions()
        targets = torch.tensor([0, 3, -100, 1, 2, 2])
        return F.linear_cross_entropy(
            x, net.fc.weight, targets, reduction=reduction, options=options
        )

    net = Net(loss)
    assert_like_python(
        net, export(net, tmp_path / "net.pt2", (rows(6),)), call(rows(6)), tolerance=1e-5
    )


def slow_nms(boxes, scores, threshold):
    def area(box):
        return (box[2:] - box[:2]).clamp_min(0).prod()

    def overlap(a, b):
        common = area(torch.cat([a[:2].maximum(b[:2]), a[2:].minimum(b[2:])]))
        return common / (area(a) + area(b) - common)

    kept = []
    for i in scores.argsort(descending=True, stable=True).tolist():
        kept += [i] * all(overlap(boxes[i], boxes[k]) <= threshold for k in kept)
    return torch.tensor(kept)


def slow_roi_align(images, rois, scale, height, width, ratio, aligned):
    """From the definition: each bin is the mean of a grid of bilinear samples."""

    def places(start, end, bins, pixels):
        extent = (end - start) * scale if aligned else max((end - start) * scale, 1)
        samples = ratio if ratio > 0 else int(-(-extent // bins))
        steps = (torch.arange(bins * samples) + 0.5) * extent / (bins * samples)
        at = start * scale - 0.5 * aligned + steps
        return 2 * at / (pixels - 1) - 1, (at >= -1) & (at <= pixels)

    pooled = []
    for image, x1, y1, x2, y2 in rois.tolist():
        x, has_x = places(x1, x2, width, images.shape[3])
        y, has_y = places(y1, y2, height, images.shape[2])
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)[None]
        samples = F.grid_sample(images[int(image)][None], grid, "bilinear", "border", True)
        pooled.append(F.adaptive_avg_pool2d(samples * has_x * has_y[:, None], (height, width)))
    return torch.cat(pooled)


# torchvision's wheel does not load on every build of torch. Where it does, it is the oracle.
if importlib.util.find_spec("torchvision"):
    importlib.import_module("torchvision")
else:
    VISION = torch.library.Library("torchvision", "DEF")
    VISION.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    VISION.define(
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"
    )
    VISION.impl("nms", slow_nms, "CPU")
    VISION.impl("roi_align", slow_roi_align, "CPU")
    torch.library.register_fake(
        "torchvision::nms",
        lambda *_: torch.empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long),
    )
    torch.library.register_fake(
        "torchvision::roi_align",
        lambda images, rois, _, h, w, *__: images.new_empty(len(rois), images.shape[1], h, w),
    )


def random_boxes(count):
    generator = torch.Generator().manual_seed(count)
    corners = torch.rand(count, 2, generator=generator) * 24 - 6
    return torch.cat([corners, corners + 0.2 + torch.rand(count, 2, generator=generator) * 14], 1)


def test_nms_keeps_the_best_of_overlapping_boxes(tmp_path):
    net = Net(lambda net, x: torch.ops.torchvision.nms(x, x.sum(1).sin(), 0.2))
    assert 5 < len(net(random_boxes(40))) < 35
    path = export(net, tmp_path / "net.pt2", (random_boxes(40),))
    assert_like_python(net, path, call(random_boxes(40)))


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True), (-1, False)])
def test_roi_align_has_its_values_and_gradients_also_past_the_edges(tmp_path, ratio, aligned):
    def with_operator(align):
        def function(net, boxes):
            images = net.fc(torch.arange(2 * 3 * 14 * 4.0).sin().view(-1, 4)).view(2, 3, 7, 8)
            rois = torch.cat([torch.arange(12.0)[:, None] % 2, boxes], 1)
            return align(images, rois, 0.5, 2, 3, ratio, aligned)

        return Net(function)

    boxes = random_boxes(12)
    path = export(with_operator(torch.ops.torchvision.roi_align), tmp_path / "net.pt2", (boxes,))
    assert_like_python(with_operator(slow_roi_align), path, call(boxes), tolerance=1e-5)
    real = with_operator(torch.ops.torchvision.roi_align)
    assert_like_python(real, path, call(boxes, infer=True), tolerance=1e-5)

#include <ATen/ATen.h>

#include "torchrig/core/text.h"
#include "torchrig/exported/builtin_operators.h"

// torchvision's nms and roi_align. They work on any device, and autograd gives the gradients.
namespace torchrig::detail {
namespace {

template <typename Real>
std::vector<int64_t> survivors(const at::Tensor& sorted, double threshold) {
  const auto boxes = sorted.accessor<Real, 2>();
  const auto area = [](const auto& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const auto overlap = [](const auto& a, const auto& b, int axis) {
    return std::max<Real>(0, std::min(a[axis + 2], b[axis + 2]) - std::max(a[axis], b[axis]));
  };
  std::vector<int64_t> kept;
  for (int64_t i = 0; i < sorted.size(0); ++i) {
    const auto hides_it = [&](int64_t better) {
      const Real common = overlap(boxes[better], boxes[i], 0) * overlap(boxes[better], boxes[i], 1);
      return common / (area(boxes[better]) + area(boxes[i]) - common) > threshold;
    };
    if (std::ranges::none_of(kept, hides_it)) kept.push_back(i);
  }
  return kept;
}

at::Tensor suppress_overlaps(const at::Tensor& boxes, const at::Tensor& scores, double threshold) {
  if (boxes.dim() != 2 || boxes.size(1) != 4 || scores.sizes() != boxes.sizes().slice(0, 1))
    fail("nms takes boxes [N, 4] and scores [N], but was given ", boxes.sizes(), " and ",
         scores.sizes(), '.');
  const at::Tensor order = scores.argsort(/*stable=*/true, 0, /*descending=*/true);
  const at::Tensor sorted = boxes.detach().index_select(0, order).cpu();
  const std::vector<int64_t> kept = sorted.scalar_type() == at::kDouble
                                        ? survivors<double>(sorted, threshold)
                                        : survivors<float>(sorted.to(at::kFloat), threshold);
  return order.index_select(0, at::tensor(kept, at::kLong).to(order.device()));
}

// Each bin is the mean of bilinear samples on a grid, which separates by axis. This has the weight
// of each pixel in each bin along one axis, for the pixels from `first` on that have any.
struct BinWeights {
  BinWeights(double start, double extent, int64_t bins, int64_t samples, int64_t pixels) {
    const double bin = extent / static_cast<double>(bins);
    if (samples <= 0) samples = static_cast<int64_t>(std::clamp(std::ceil(bin), 0.0, 1e6));
    const auto pixel_at = [&](double place) {
      return static_cast<int64_t>(std::clamp(place, 0.0, static_cast<double>(pixels - 1)));
    };
    first = pixel_at(std::min(start, start + extent));
    const int64_t last = pixel_at(std::max({start, start + extent, 0.0}) + 1);
    weights = at::zeros({bins, last - first + 1}, at::kDouble);
    auto table = weights.accessor<double, 2>();
    const auto count = static_cast<double>(samples);
    for (int64_t i = 0; i < bins * samples; ++i) {
      const double place = start + ((static_cast<double>(i) + 0.5) * bin / count);
      if (place < -1 || place > static_cast<double>(pixels)) continue;
      const int64_t low = std::clamp(pixel_at(place), first, last);
      const double beyond = std::clamp(place - static_cast<double>(low), 0.0, 1.0);
      table[i / samples][low - first] += (1 - beyond) / count;
      table[i / samples][std::min(low + 1, last) - first] += beyond / count;
    }
  }

  int64_t first;
  at::Tensor weights;
};

at::Tensor align_regions(const at::Tensor& input, const at::Tensor& rois, double scale,
                         int64_t height, int64_t width, int64_t samples, bool is_aligned) {
  const at::Tensor on_host = rois.detach().to(at::kCPU, at::kDouble);
  if (input.dim() != 4 || rois.dim() != 2 || rois.size(1) != 5 ||
      !on_host.isfinite().all().item<bool>())
    fail("roi_align takes images [N, C, H, W] and finite regions [K, 5], but was given ",
         input.sizes(), " and ", rois.sizes(), '.');
  if (rois.size(0) == 0) return input.new_zeros({0, input.size(1), height, width});
  const auto regions = on_host.accessor<double, 2>();
  const auto along = [&](int64_t region, int axis, int64_t bins) {
    const double start = regions[region][1 + axis] * scale;
    const double extent = (regions[region][3 + axis] * scale) - start;
    return BinWeights(start - (is_aligned ? 0.5 : 0), is_aligned ? extent : std::max(extent, 1.0),
                      bins, samples, input.size(3 - axis));
  };
  std::vector<at::Tensor> pooled;
  for (int64_t i = 0; i < rois.size(0); ++i) {
    const BinWeights x = along(i, 0, width);
    const BinWeights y = along(i, 1, height);
    const at::Tensor patch = input.select(0, static_cast<int64_t>(regions[i][0]))
                                 .narrow(1, y.first, y.weights.size(1))
                                 .narrow(2, x.first, x.weights.size(1));
    pooled.push_back(
        y.weights.to(input.options()).matmul(patch.matmul(x.weights.to(input.options()).t())));
  }
  return at::stack(pooled);
}

}  // namespace

void define_detection_operators(torch::Library& library) {
  library.def("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor", suppress_overlaps);
  library.def(
      "roi_align(Tensor input, Tensor rois, float spatial_scale, int pooled_height, int "
      "pooled_width, "
      "int sampling_ratio, bool aligned) -> Tensor",
      align_regions);
}

}  // namespace torchrig::detail

#include "torchrig/distributed/channel_math.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "torchrig/core/vectorize.h"

namespace torchrig::detail {
namespace {

constexpr int64_t kElementsPerTask = 32768;

// An activation as [outer, channels, inner]. Channels-last and [N, C] have an inner size of 1.
struct ChannelLayout {
  explicit ChannelLayout(const at::Tensor& x)
      : format(x.suggest_memory_format()),
        channels(x.size(1)),
        inner(format == at::MemoryFormat::Contiguous ? c10::multiply_integers(x.sizes().slice(2)) : 1),
        outer(x.numel() / std::max<int64_t>(channels * inner, 1)) {}

  at::Tensor arrange(const at::Tensor& t, at::ScalarType dtype) const {
    return t.defined() ? t.to(dtype).contiguous(format) : t;
  }

  at::MemoryFormat format;
  int64_t channels;
  int64_t inner;
  int64_t outer;
};

template <typename T>
struct SumsPass {
  const T* x;
  const T* weights;
  const double* centre;
  double* first;
  double* second;
};

// Sums are in float64, so one pass is exact enough however far the mean is from zero.
template <bool Weighted, typename T>
TORCHRIG_WIDE_VECTORS void sum_channels(SumsPass<T> p, ChannelLayout layout, int64_t begin, int64_t end) {
  for (int64_t row = 0; row < layout.outer; ++row) {
    const int64_t base = row * layout.channels;
    if (layout.inner == 1) {
#pragma omp simd
      for (int64_t c = begin; c < end; ++c) {
        const double d = p.x[base + c] - p.centre[c];
        const double w = Weighted ? p.weights[base + c] : d;
        p.first[c] += w;
        p.second[c] += w * d;
      }
      continue;
    }
    for (int64_t c = begin; c < end; ++c) {
      const int64_t from = (base + c) * layout.inner;
      const double centre = p.centre[c];
      // Lanes of our own fix the order of the additions, whatever the width of the vectors.
      constexpr int64_t kLanes = 4;
      using Lanes = double __attribute__((vector_size(kLanes * sizeof(double))));
      Lanes first = {};
      Lanes second = {};
      int64_t i = from;
      for (; i + kLanes <= from + layout.inner; i += kLanes) {
        const Lanes d = Lanes{p.x[i], p.x[i + 1], p.x[i + 2], p.x[i + 3]} - centre;
        Lanes w = d;
        if constexpr (Weighted) w = Lanes{p.weights[i], p.weights[i + 1], p.weights[i + 2], p.weights[i + 3]};
        first += w;
        second += w * d;
      }
      for (; i < from + layout.inner; ++i) {
        const double d = p.x[i] - centre;
        const double w = Weighted ? p.weights[i] : d;
        first[0] += w;
        second[0] += w * d;
      }
      p.first[c] += (first[0] + first[1]) + (first[2] + first[3]);
      p.second[c] += (second[0] + second[1]) + (second[2] + second[3]);
    }
  }
}

template <typename T>
struct AffinePass {
  const T* x;
  const T* other;
  const T* centre;
  const T* scale;
  const T* shift;
  const T* other_scale;
  T* out;
};

template <bool HasOther, typename T>
TORCHRIG_WIDE_VECTORS void map_rows(AffinePass<T> p, ChannelLayout layout, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const int64_t base = row * layout.channels;
    if (layout.inner == 1) {
#pragma omp simd
      for (int64_t c = 0; c < layout.channels; ++c) {
        const T value = ((p.x[base + c] - p.centre[c]) * p.scale[c]) + p.shift[c];
        p.out[base + c] = HasOther ? value + (p.other[base + c] * p.other_scale[c]) : value;
      }
      continue;
    }
    for (int64_t c = 0; c < layout.channels; ++c) {
      const int64_t from = (base + c) * layout.inner;
      const T centre = p.centre[c];
      const T scale = p.scale[c];
      const T shift = p.shift[c];
      const T other_scale = HasOther ? p.other_scale[c] : 0;
#pragma omp simd
      for (int64_t i = from; i < from + layout.inner; ++i) {
        const T value = ((p.x[i] - centre) * scale) + shift;
        p.out[i] = HasOther ? value + (p.other[i] * other_scale) : value;
      }
    }
  }
}

at::ScalarType working_dtype(const at::Tensor& x) {
  return x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

template <typename T>
const T* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

}  // namespace

at::Tensor per_channel(const at::Tensor& vector, const at::Tensor& x) {
  at::DimVector shape(x.dim(), 1);
  shape[1] = x.size(1);
  return vector.view(shape);
}

at::DimVector batch_dimensions(const at::Tensor& x) {
  at::DimVector dimensions{0};
  for (int64_t d = 2; d < x.dim(); ++d) dimensions.push_back(d);
  return dimensions;
}

at::Tensor channel_sums(const at::Tensor& x, const at::Tensor& centre, const at::Tensor& weights) {
  const at::ScalarType dtype = working_dtype(x);
  if (!x.is_cpu()) {
    const at::Tensor rounded = centre.to(dtype);
    const at::Tensor d = x - per_channel(rounded, x);
    const at::Tensor w = weights.defined() ? weights : d;
    const at::Tensor first = w.sum(batch_dimensions(x), false, at::kDouble);
    return at::stack({first, (w * d).sum(batch_dimensions(x), false, at::kDouble) - (first * (centre - rounded))});
  }
  const ChannelLayout layout(x);
  const at::Tensor values = layout.arrange(x, dtype);
  const at::Tensor factors = layout.arrange(weights, dtype);
  at::Tensor sums = at::zeros({2, layout.channels}, at::kDouble);
  const int64_t grain = std::max<int64_t>(layout.inner == 1 ? 16 : 1,
                                          kElementsPerTask / std::max<int64_t>(layout.outer * layout.inner, 1));
  AT_DISPATCH_FLOATING_TYPES(dtype, "channel_sums", [&] {
    const SumsPass<scalar_t> pass{values.const_data_ptr<scalar_t>(), data_or_null<scalar_t>(factors),
                                  centre.const_data_ptr<double>(), sums.data_ptr<double>(),
                                  sums.data_ptr<double>() + layout.channels};
    at::parallel_for(0, layout.channels, grain, [&](int64_t begin, int64_t end) {
      (factors.defined() ? sum_channels<true>(pass, layout, begin, end)
                         : sum_channels<false>(pass, layout, begin, end));
    });
  });
  return sums;
}

at::Tensor channel_affine(const at::Tensor& x, const at::Tensor& centre, const at::Tensor& scale,
                          const at::Tensor& shift, const at::Tensor& other, const at::Tensor& other_scale) {
  const at::ScalarType dtype = working_dtype(x);
  // What rounding takes from the centre goes into the shift.
  const at::Tensor rounded = centre.to(dtype);
  const at::Tensor offset = at::addcmul(shift, rounded - centre, scale).to(dtype);
  const at::Tensor factor = scale.to(dtype);
  const at::Tensor other_factor = other.defined() ? other_scale.to(dtype) : at::Tensor();
  if (!x.is_cpu()) {
    const at::Tensor out = at::addcmul(per_channel(offset, x), x - per_channel(rounded, x), per_channel(factor, x));
    if (other.defined()) out.addcmul_(other, per_channel(other_factor, x));
    return out.to(x.scalar_type());
  }
  const ChannelLayout layout(x);
  const at::Tensor values = layout.arrange(x, dtype);
  const at::Tensor others = layout.arrange(other, dtype);
  const at::Tensor out = at::empty(x.sizes(), values.options(), layout.format);
  const int64_t grain = std::max<int64_t>(1, kElementsPerTask / std::max<int64_t>(layout.channels * layout.inner, 1));
  AT_DISPATCH_FLOATING_TYPES(dtype, "channel_affine", [&] {
    const AffinePass<scalar_t> pass{values.const_data_ptr<scalar_t>(),  data_or_null<scalar_t>(others),
                                    rounded.const_data_ptr<scalar_t>(), factor.const_data_ptr<scalar_t>(),
                                    offset.const_data_ptr<scalar_t>(),  data_or_null<scalar_t>(other_factor),
                                    out.data_ptr<scalar_t>()};
    at::parallel_for(0, layout.outer, grain, [&](int64_t begin, int64_t end) {
      (others.defined() ? map_rows<true>(pass, layout, begin, end) : map_rows<false>(pass, layout, begin, end));
    });
  });
  return out.to(x.scalar_type());
}

}  // namespace torchrig::detail

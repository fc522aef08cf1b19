#include "torchrig/parallel/channel_math.h"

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
        inner(format == at::MemoryFormat::Contiguous ? c10::multiply_integers(x.sizes().slice(2))
                                                     : 1),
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
TORCHRIG_WIDE_VECTORS void sum_channels(SumsPass<T> p, ChannelLayout layout, int64_t begin,
                                        int64_t end) {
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
        if constexpr (Weighted)
          w = Lanes{p.weights[i], p.weights[i + 1], p.weights[i + 2], p.weights[i + 3]};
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
TORCHRIG_WIDE_VECTORS void map_rows(AffinePass<T> p, ChannelLayout layout, int64_t begin,
                                    int64_t end) {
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

// What rounding to the working dtype adds to a centre. Callers make up for it elsewhere.
double rounding_of(double centre, at::ScalarType dtype) {
  return dtype == at::kDouble ? 0 : static_cast<float>(centre) - centre;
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

Channels to_channels(const at::Tensor& vector) {
  const bool is_plain = vector.is_cpu() && vector.scalar_type() == working_dtype(vector);
  const at::Tensor host = is_plain ? vector : vector.to(at::kCPU, at::kDouble);
  Channels values(host.numel());
  AT_DISPATCH_FLOATING_TYPES(host.scalar_type(), "to_channels", [&] {
    const auto items = host.accessor<const scalar_t, 1>();
    for (int64_t c = 0; c < host.numel(); ++c) values[c] = items[c];
  });
  return values;
}

at::Tensor from_channels(std::span<const double> values, const at::TensorOptions& options) {
  const at::Tensor host =
      at::empty({std::ssize(values)}, options.dtype() == at::kDouble ? at::kDouble : at::kFloat);
  AT_DISPATCH_FLOATING_TYPES(host.scalar_type(), "from_channels",
                             [&] { std::ranges::copy(values, host.data_ptr<scalar_t>()); });
  return host.options().type_equal(options)
             ? host
             : host.to(options.device(), options.dtype().toScalarType());
}

Channels channel_sums(const at::Tensor& x, const Channels& centre, const at::Tensor& weights) {
  const at::ScalarType dtype = working_dtype(x);
  const ChannelLayout layout(x);
  const at::Tensor values = layout.arrange(x, dtype);
  const at::Tensor factors = layout.arrange(weights, dtype);
  Channels sums(2 * layout.channels);
  const int64_t grain =
      std::max<int64_t>(layout.inner == 1 ? 16 : 1,
                        kElementsPerTask / std::max<int64_t>(layout.outer * layout.inner, 1));
  AT_DISPATCH_FLOATING_TYPES(dtype, "channel_sums", [&] {
    const SumsPass<scalar_t> pass{values.const_data_ptr<scalar_t>(),
                                  data_or_null<scalar_t>(factors), centre.data(), sums.data(),
                                  sums.data() + layout.channels};
    at::parallel_for(0, layout.channels, grain, [&](int64_t begin, int64_t end) {
      (factors.defined() ? sum_channels<true>(pass, layout, begin, end)
                         : sum_channels<false>(pass, layout, begin, end));
    });
  });
  return sums;
}

at::Tensor channel_affine(const at::Tensor& x, const Channels& centre, const Channels& scale,
                          Channels shift, const at::Tensor& other, const Channels& other_scale) {
  const at::ScalarType dtype = working_dtype(x);
  for (size_t c = 0; c < centre.size(); ++c) shift[c] += rounding_of(centre[c], dtype) * scale[c];
  const ChannelLayout layout(x);
  const at::Tensor values = layout.arrange(x, dtype);
  const at::Tensor others = layout.arrange(other, dtype);
  const at::Tensor out = at::empty(x.sizes(), values.options(), layout.format);
  const int64_t grain =
      std::max<int64_t>(1, kElementsPerTask / std::max<int64_t>(layout.channels * layout.inner, 1));
  AT_DISPATCH_FLOATING_TYPES(dtype, "channel_affine", [&] {
    const auto narrow = [](const Channels& wide) {
      return std::vector<scalar_t>(wide.begin(), wide.end());
    };
    const std::array vectors{narrow(centre), narrow(scale), narrow(shift), narrow(other_scale)};
    const AffinePass<scalar_t> pass{values.const_data_ptr<scalar_t>(),
                                    data_or_null<scalar_t>(others),
                                    vectors[0].data(),
                                    vectors[1].data(),
                                    vectors[2].data(),
                                    vectors[3].data(),
                                    out.data_ptr<scalar_t>()};
    at::parallel_for(0, layout.outer, grain, [&](int64_t begin, int64_t end) {
      (others.defined() ? map_rows<true>(pass, layout, begin, end)
                        : map_rows<false>(pass, layout, begin, end));
    });
  });
  return out.to(x.scalar_type());
}

}  // namespace torchrig::detail

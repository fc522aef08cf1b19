#include <iostream>

#include <ATen/ATen.h>

#include "cli/commands.h"
#include "torchrig/core/sparse.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/io/pt2_archive.h"
#include "torchrig/io/safetensors.h"
#include "torchrig/io/tensor_writer.h"
#include "torchrig/pool/pack.h"

namespace torchrig::cli {
namespace {

using detail::concat;
using detail::escape;

std::string describe(const at::Tensor& tensor) {
  return concat(detail::dtype_name(tensor.scalar_type()), ' ', tensor.sizes(),
                detail::has_sparse_layout(tensor)
                    ? " sparse " + detail::sparse_layout_name(tensor.layout())
                    : "");
}

void print_notes(const TensorFile& file) {
  for (const std::string& note : file.notes()) std::cerr << "note: " << note << '\n';
}

// The largest absolute difference, where NaN equals NaN and differs from all else without bound.
double largest_difference(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor first = detail::plain_cpu(a).view(-1);
  const at::Tensor second = detail::plain_cpu(b).view(-1);
  const bool same_dtype = a.dtype() == b.dtype();
  if (same_dtype && std::ranges::equal(detail::bytes_of(first), detail::bytes_of(second))) return 0;
  if (a.scalar_type() == at::kFloat4_e2m1fn_x2 || b.scalar_type() == at::kFloat4_e2m1fn_x2)
    return INFINITY;
  const at::ScalarType wide = a.is_complex() || b.is_complex() ? at::kComplexDouble : at::kDouble;
  // Integers that differ do so by at least 1, even if they are too large for a double to show it.
  double largest = same_dtype && at::isIntegralType(a.scalar_type(), true) ? 1 : 0;
  constexpr int64_t kPiece = 1 << 18;
  for (int64_t from = 0; from < first.numel(); from += kPiece) {
    const at::Tensor x = first.slice(0, from, from + kPiece).to(wide);
    const at::Tensor y = second.slice(0, from, from + kPiece).to(wide);
    const at::Tensor gaps = (x - y)
                                .abs()
                                .nan_to_num(INFINITY, INFINITY)
                                .masked_fill((x == y) | (x.isnan() & y.isnan()), 0);
    largest = std::max(largest, gaps.max().item<double>());
  }
  return largest;
}

// The same for two sparse tensors, on the places where either has a value.
double largest_sparse_difference(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor x = a.to_sparse().coalesce();
  const at::Tensor y = b.to_sparse().coalesce();
  if (x.sparse_dim() != y.sparse_dim()) return largest_difference(a.to_dense(), b.to_dense());
  const auto with_places_of = [](const at::Tensor& own, const at::Tensor& other) {
    const at::Tensor zeros = at::zeros(other.values().sizes(), own.scalar_type());
    return detail::from_sparse_parts(
               {at::cat({own.indices(), other.indices()}, 1), at::cat({own.values(), zeros})},
               own.sizes(), at::kSparse, false)
        .coalesce()
        .values();
  };
  return largest_difference(with_places_of(x, y), with_places_of(y, x));
}

NamedTensors read_with_notes(const TensorFile& file) {
  NamedTensors tensors = file.read_all();
  print_notes(file);
  return tensors;
}

}  // namespace

int convert(const std::string& from, const std::string& to, const std::string& key,
            const std::string& dtype, int64_t max_shard_bytes) {
  const TensorFile file = TensorFile(from).select(key);
  print_notes(file);
  Metadata metadata = file.metadata();
  if (!to.ends_with(".safetensors")) {
    metadata.erase("format");
    if (!metadata.empty()) std::cerr << "note: left out the metadata, which only safetensors has\n";
    metadata.clear();
  }
  detail::copy_tensors(
      file, to, metadata,
      {.dtype = detail::dtype_from_name(dtype), .max_shard_bytes = max_shard_bytes});
  return 0;
}

int diff(const std::string& first, const std::string& second, const std::string& key,
         double tolerance) {
  if (!(tolerance >= 0)) detail::fail("--tolerance must be a number, 0 or more.");
  // A key is for the nested one of the two files; the other may hold just the weights.
  const auto has_key = [&](const TensorFile& file) {
    return std::ranges::any_of(file.tensors(),
                               [&](const TensorInfo& t) { return t.name.starts_with(key + '.'); });
  };
  const TensorFile file_a(first);
  const TensorFile file_b(second);
  // Two programs differ if their constants do.
  const bool is_whole =
      key.empty() && file_a.format() == detail::kPt2Format && file_b.format() == detail::kPt2Format;
  const NamedTensors a = read_with_notes(
      is_whole ? file_a : file_a.select(has_key(file_a) || !has_key(file_b) ? key : ""));
  const NamedTensors b =
      read_with_notes(is_whole ? file_b : file_b.select(has_key(file_b) ? key : ""));
  int64_t differences = 0;
  const auto report = [&](const std::string& name, const std::string& what) {
    std::cout << escape(name) << ": " << what << '\n';
    ++differences;
  };
  for (const auto& item : a) {
    const at::Tensor* other = b.find(item.key());
    if (other == nullptr) {
      report(item.key(), "only in " + escape(first));
    } else if (item->sizes() != other->sizes() || item->layout() != other->layout() ||
               (item->dtype() != other->dtype() && tolerance == 0)) {
      report(item.key(), describe(*item) + " against " + describe(*other));
    } else if (const double gap = detail::has_sparse_layout(*item)
                                      ? largest_sparse_difference(*item, *other)
                                      : largest_difference(*item, *other);
               gap > tolerance) {
      report(item.key(), concat("values differ by up to ", gap));
    }
  }
  for (const auto& item : b) {
    if (!a.contains(item.key())) report(item.key(), "only in " + escape(second));
  }
  std::cout << (differences == 0 ? concat("all ", a.size(), " tensors are equal")
                                 : concat("tensors that differ: ", differences))
            << '\n';
  return differences == 0 ? 0 : 1;
}

int pack(const std::string& from, const std::string& to, const std::string& key,
         const std::string& plan) {
  const TensorFile file = TensorFile(from).select(key);
  print_notes(file);
  write_pack(file, to, plan.empty() ? LoadPlan() : LoadPlan::load(plan));
  return 0;
}

}  // namespace torchrig::cli

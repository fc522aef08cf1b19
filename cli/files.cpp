#include <iomanip>
#include <iostream>

#include <ATen/ATen.h>

#include "cli/commands.h"
#include "torchrig/core/tensors.h"
#include "torchrig/core/text.h"
#include "torchrig/io/json.h"
#include "torchrig/io/tensor_file.h"
#include "torchrig/pool/pack.h"

namespace torchrig::cli {
namespace {

using detail::concat;
using detail::escape;

struct Totals {
  explicit Totals(const std::vector<TensorInfo>& tensors) {
    for (const TensorInfo& tensor : tensors) {
      if (!tensor.tied_to.empty()) continue;
      elements += tensor.numel();
      bytes += tensor.bytes();
    }
  }
  int64_t elements = 0;
  int64_t bytes = 0;
};

std::string describe(const TensorInfo& tensor) {
  return concat(detail::dtype_name(tensor.dtype), ' ', at::IntArrayRef(tensor.shape));
}

void print_json(const TensorFile& file, const std::vector<TensorInfo>& tensors) {
  const Totals totals(tensors);
  detail::Json json = {{"format", file.format()},           {"tensors", detail::Json::array()},
                       {"metadata", file.metadata()},       {"notes", file.notes()},
                       {"total_elements", totals.elements}, {"total_bytes", totals.bytes}};
  for (const TensorInfo& tensor : tensors) {
    json["tensors"].push_back(
        {{"name", tensor.name},
         {"dtype", detail::dtype_name(tensor.dtype)},
         {"shape", tensor.shape},
         {"bytes", tensor.bytes()},
         {"tied_to", tensor.tied_to.empty() ? detail::Json() : detail::Json(tensor.tied_to)}});
  }
  std::cout << json.dump(1, ' ', /*ensure_ascii=*/true, detail::Json::error_handler_t::replace)
            << '\n';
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

}  // namespace

int inspect(const std::string& path, bool as_json) {
  const TensorFile file(path);
  const std::vector<TensorInfo> tensors = file.tensors();
  if (as_json) {
    print_json(file, tensors);
    return 0;
  }
  size_t width = 0;
  for (const TensorInfo& tensor : tensors)
    width = std::clamp<size_t>(escape(tensor.name).size(), width, 80);
  for (const TensorInfo& tensor : tensors) {
    std::cout << std::left << std::setw(static_cast<int>(width)) << escape(tensor.name) << "  "
              << describe(tensor)
              << (tensor.tied_to.empty() ? "" : "  tied to " + escape(tensor.tied_to)) << '\n';
  }
  for (const auto& [key, value] : file.metadata()) {
    std::cout << "metadata: " << detail::quote(key) << " = " << detail::quote(value) << '\n';
  }
  for (const std::string& note : file.notes()) std::cout << "note: " << note << '\n';
  const Totals totals(tensors);
  std::cout << file.format() << ": " << tensors.size() << " tensors, "
            << detail::format_count(totals.elements) << " elements, "
            << detail::format_bytes(totals.bytes) << '\n';
  return 0;
}

int convert(const std::string& from, const std::string& to, const std::string& key) {
  const TensorFile file = TensorFile(from).select(key);
  print_notes(file);
  Metadata metadata = file.metadata();
  if (!to.ends_with(".safetensors")) {
    metadata.erase("format");
    if (!metadata.empty()) std::cerr << "note: left out the metadata, which only safetensors has\n";
    metadata.clear();
  }
  save_tensors(file.read_all(), to, metadata);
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
  const NamedTensors a = file_a.select(has_key(file_a) || !has_key(file_b) ? key : "").read_all();
  const NamedTensors b = file_b.select(has_key(file_b) ? key : "").read_all();
  int64_t differences = 0;
  const auto report = [&](const std::string& name, const std::string& what) {
    std::cout << escape(name) << ": " << what << '\n';
    ++differences;
  };
  for (const auto& item : a) {
    const at::Tensor* other = b.find(item.key());
    if (other == nullptr) {
      report(item.key(), "only in " + escape(first));
    } else if (item->sizes() != other->sizes() ||
               (item->dtype() != other->dtype() && tolerance == 0)) {
      report(item.key(), describe({"", item->scalar_type(), item->sizes().vec()}) + " against " +
                             describe({"", other->scalar_type(), other->sizes().vec()}));
    } else if (const double gap = largest_difference(*item, *other); gap > tolerance) {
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

#include <iostream>

#include "cli/commands.h"
#include "torchrig/checkpoint/checkpoint_info.h"
#include "torchrig/core/sparse.h"
#include "torchrig/core/tensors.h"
#include "torchrig/exported/exported.h"
#include "torchrig/io/contents.h"
#include "torchrig/io/json.h"
#include "torchrig/io/pt2_archive.h"
#include "torchrig/io/tensor_file.h"

namespace torchrig::cli {
namespace {

using detail::Json;
using detail::StoredTensor;

std::string ascii_json(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

// A file may list millions of tensors, so they are printed from its own list, one by one.
class TensorTable {
 public:
  explicit TensorTable(const TensorFile& file)
      : file_(file), tensors_(contents_of(file).tensors), first_(detail::first_of_same(tensors_)) {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (first_[i] != i) continue;
      elements_ += tensors_[i].numel();
      bytes_ += stored_bytes(tensors_[i]);
    }
  }

  void print_text() const {
    size_t width = 0;
    for (const StoredTensor& tensor : tensors_)
      width = std::clamp<size_t>(tensor.name.size(), width, 80);
    std::string line;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const StoredTensor& tensor = tensors_[i];
      line = detail::escape(tensor.name);
      line.resize(std::max(line.size(), width) + 2, ' ');
      line.append(detail::dtype_name(tensor.dtype)).append(" [");
      for (const int64_t& size : tensor.sizes)
        line.append(&size == tensor.sizes.data() ? "" : ", ").append(std::to_string(size));
      line += ']';
      if (tensor.blob->sparse) line += " sparse " + detail::sparse_layout_name(tensor.layout());
      if (first_[i] != i) line += "  tied to " + detail::escape(tensors_[first_[i]].name);
      std::cout << (line += '\n');
    }
    for (const auto& [key, value] : file_.metadata())
      std::cout << "metadata: " << detail::quote(key) << " = " << detail::quote(value) << '\n';
    for (const std::string& note : file_.notes()) std::cout << "note: " << note << '\n';
    std::cout << file_.format() << ": " << tensors_.size() << " tensors, "
              << detail::format_count(elements_) << " elements, " << detail::format_bytes(bytes_)
              << '\n';
  }

  void print_json(const Json& methods) const {
    std::cout << "{\n \"format\": " << ascii_json(file_.format())
              << ",\n \"metadata\": " << ascii_json(file_.metadata())
              << ",\n \"notes\": " << ascii_json(file_.notes()) << ",\n \"tensors\": [";
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const StoredTensor& tensor = tensors_[i];
      Json entry = {{"name", tensor.name},
                    {"dtype", detail::dtype_name(tensor.dtype)},
                    {"shape", at::IntArrayRef(tensor.sizes).vec()},
                    {"bytes", stored_bytes(tensor)},
                    {"tied_to", first_[i] == i ? Json() : Json(tensors_[first_[i]].name)}};
      if (tensor.blob->sparse) entry["sparse"] = detail::sparse_layout_name(tensor.layout());
      std::cout << (i == 0 ? "\n  " : ",\n  ") << ascii_json(entry);
    }
    std::cout << "\n ],\n";
    if (!methods.is_null()) std::cout << " \"methods\": " << ascii_json(methods) << ",\n";
    std::cout << " \"total_bytes\": " << bytes_ << ",\n \"total_elements\": " << elements_
              << "\n}\n";
  }

 private:
  static int64_t stored_bytes(const StoredTensor& tensor) {
    const auto& sparse = tensor.blob->sparse;
    return sparse ? sparse->bytes : tensor.nbytes();
  }

  const TensorFile& file_;
  const std::vector<StoredTensor>& tensors_;
  std::vector<size_t> first_;
  int64_t elements_ = 0;
  int64_t bytes_ = 0;
};

// For each method its signature, and what the server would make of it.
Json describe_methods(const std::string& path, const InspectOptions& options) {
  const Exported net =
      load_exported(path, {.load_weights = false, .disabled_passes = options.disabled_passes});
  if (options.frozen) net.ptr()->freeze();
  Json methods = Json::array();
  for (const std::string& name : net->method_names()) {
    const ExportedMethod method = net->method(name);
    Json& entry = methods.emplace_back(Json{{"name", name}, {"signature", method.signature()}});
    std::vector<std::string> graphs;
    for (const bool training : {true, false}) {
      net.ptr()->train(training);
      if (options.graph) graphs.push_back(method.graph());
    }
    graphs.erase(std::ranges::unique(graphs).begin(), graphs.end());
    if (options.graph) entry["graphs"] = graphs;
    try {
      entry["why_rows_may_mix"] = detail::facts_of(*net, at::kMeta, name).why_rows_may_mix;
    } catch (const Error& error) {
      entry["why_rows_may_mix"] = error.what();
    }
  }
  return methods;
}

void print_methods(const Json& methods) {
  for (const Json& method : methods) {
    const std::string reason = method["why_rows_may_mix"];
    std::cout << "\nmethod " << detail::escape(method["name"].get<std::string>()) << '\n'
              << method["signature"].get<std::string>()
              << (reason.empty() ? "rows stay apart" : "rows may mix: " + reason) << '\n';
    const auto graphs = method.value("graphs", std::vector<std::string>());
    if (graphs.size() == 1) std::cout << graphs[0];
    if (graphs.size() == 2)
      std::cout << "in training mode: " << graphs[0] << "in eval mode: " << graphs[1];
  }
}

void print_run_text(const std::vector<CheckpointInfo>& all) {
  for (const CheckpointInfo& info : all) {
    std::cout << detail::escape(info.path.filename().string()) << "  ";
    if (!info.problem.empty()) {
      std::cout << "cannot be resumed: " << info.problem << '\n';
      continue;
    }
    std::cout << "format " << info.version << ", " << info.ranks
              << (info.ranks == 1 ? " rank, " : " ranks, ") << detail::format_bytes(info.bytes)
              << "  " << detail::escape(detail::comma_list(info.parts));
    for (const auto& [name, value] : info.metrics)
      std::cout << "  " << detail::escape(name) << '=' << value;
    std::cout << '\n';
  }
  std::cout << "run: " << all.size() << (all.size() == 1 ? " checkpoint\n" : " checkpoints\n");
}

void print_run_json(const std::vector<CheckpointInfo>& all) {
  Json json = {{"format", "run"}, {"checkpoints", Json::array()}};
  for (const CheckpointInfo& info : all) {
    json["checkpoints"].push_back(
        {{"path", info.path.string()},
         {"number", info.number},
         {"version", info.version},
         {"ranks", info.ranks},
         {"bytes", info.bytes},
         {"parts", info.parts},
         {"metrics", info.metrics},
         {"problem", info.problem.empty() ? Json() : Json(info.problem)}});
  }
  std::cout << ascii_json(json, 1) << '\n';
}

}  // namespace

int inspect(const std::string& path, const InspectOptions& options) {
  std::error_code ignored;  // Opening the path gives the reason.
  const std::vector<CheckpointInfo> run = std::filesystem::is_directory(path, ignored)
                                              ? list_checkpoints(path)
                                              : std::vector<CheckpointInfo>();
  std::optional<TensorFile> file;
  try {
    file.emplace(path);
  } catch (const Error&) {
    if (run.empty()) throw;
  }
  if (!file) {
    (options.json ? print_run_json : print_run_text)(run);
    return 0;
  }
  Json methods;
  try {
    if (options.graph || file->format() == detail::kPt2Format)
      methods = describe_methods(path, options);
  } catch (const Error& error) {
    if (options.graph) throw;
    std::cerr << "torchrig: its methods cannot be shown: " << error.what() << '\n';
  }
  if (options.json) {
    TensorTable(*file).print_json(methods);
  } else {
    TensorTable(*file).print_text();
    print_methods(methods);
  }
  return 0;
}

}  // namespace torchrig::cli

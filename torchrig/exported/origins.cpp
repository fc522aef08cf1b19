#include "torchrig/exported/origins.h"

#include <ranges>

namespace torchrig::detail {
namespace {

struct PythonFrame {
  /// File "PATH", line N, in FUNCTION
  std::string_view place;
  std::string_view code = {};
};

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(text, part); });
}

std::string_view text_at(const Json& metadata, const char* key) {
  const auto found = metadata.find(key);
  return found != metadata.end() ? std::string_view(found->get_ref<const std::string&>()) : "";
}

std::vector<PythonFrame> frames_in(std::string_view trace) {
  std::vector<PythonFrame> frames;
  for (const auto piece : std::views::split(trace, '\n')) {
    std::string_view line(piece.begin(), piece.end());
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    if (line.starts_with("File \"")) {
      frames.push_back({line});
    } else if (!frames.empty() && frames.back().code.empty()) {
      frames.back().code = line;
    }
  }
  return frames;
}

bool is_in_package(const PythonFrame& frame, std::string folder) {
  if (contains(frame.place, folder)) return true;
  std::ranges::replace(folder, '/', '\\');
  return contains(frame.place, folder);
}

// These libraries always hand a layer's own flag to its dropout and BatchNorm.
Origin::Mode mode_source(const PythonFrame& last, std::string_view modules) {
  if (modules.substr(modules.rfind(',') + 1).starts_with("torch.nn.modules.") ||
      std::ranges::any_of(std::array{"/torch/nn/", "/transformers/", "/timm/", "/torchvision/"},
                          [&](const char* folder) { return is_in_package(last, folder); }))
    return Origin::Mode::Layer;
  if (contains(last.code, ".training"))
    return contains(last.code, " or ") ? Origin::Mode::Unknown : Origin::Mode::Layer;
  const bool is_literal =
      contains_any(last.code, {"training=True", "train=True"}) ||
      (contains(last.code, "dropout") && contains_any(last.code, {", True)", ", True,"}));
  if (is_literal) return Origin::Mode::Literal;
  // F.dropout(x, 0.5) is on in both modes, unless it stands under an `if`, which no trace shows.
  const std::string_view call =
      last.code.substr(std::min(last.code.find("F.dropout"), last.code.size()));
  return call.ends_with(')') && std::ranges::count(call, ',') < 2 && !contains(call, "train")
             ? Origin::Mode::Default
             : Origin::Mode::Unknown;
}

// Without strict=True, a trace has only the frames that are called forward(). Each is a module's,
// unless it is a Function's, or is called by its name, or is of a module that is made on the spot.
Origin::Function function_in(const std::vector<PythonFrame>& frames, const Json& metadata) {
  const auto is_checkpoint = [](const PythonFrame& frame) {
    return is_in_package(frame, "/torch/utils/checkpoint.py") && frame.place.ends_with(" forward");
  };
  if (contains(text_at(metadata, "source_fn_stack"), "autograd.Function") ||
      std::ranges::any_of(frames, is_checkpoint))
    return Origin::Function::Certain;
  std::string_view modules = text_at(metadata, "nn_module_stack");
  if (metadata.contains("source_fn_stack") || modules.empty()) return Origin::Function::No;
  // transformers calls activations that it makes on the spot, and its Functions straight from a
  // forward().
  const auto applies = [](const PythonFrame& frame) { return contains(frame.code, ".apply("); };
  if (frames.empty() ||
      (is_in_package(frames.back(), "/transformers/") && std::ranges::none_of(frames, applies)))
    return Origin::Function::No;
  // Once without PyTorch's own modules, and once with, since a subclass may inherit its forward().
  int64_t own = 0;
  int64_t all = 0;
  for (const auto entry : std::views::split(modules, ';')) {
    own -= contains({entry.begin(), entry.end()}, ",torch.nn.") ? 0 : 1;
    all -= 1;
  }
  for (size_t i = 0; i < frames.size(); ++i) {
    const std::string_view caller = i > 0 ? frames[i - 1].code : "";
    if (!frames[i].place.ends_with(" forward") ||
        (!contains(caller, ".apply(") && contains_any(caller, {"forward(", ")("})))
      continue;
    // A slice of a Sequential is a new one.
    if (contains(frames[i].place, "container.py") && contains(caller, "](") &&
        contains(caller, ":"))
      continue;
    // A library may wrap a function in a module that is in no tree.
    if (contains(frames[i].code, "(*args, **kwargs)") &&
        (i + 1 == frames.size() || is_in_package(frames[i], "/kernels/")))
      continue;
    const bool is_stock = is_in_package(frames[i], "/torch/");
    own += is_stock ? 0 : 1;
    all += is_stock && i + 1 == frames.size() ? 0 : 1;
  }
  return own > 0 || all > 0 ? Origin::Function::Likely : Origin::Function::No;
}

}  // namespace

Origin read_origin(const Json& metadata) {
  const std::vector<PythonFrame> frames = frames_in(text_at(metadata, "stack_trace"));
  const PythonFrame last = frames.empty() ? PythonFrame() : frames.back();
  const std::string_view function = text_at(metadata, "torch_fn");
  return {.mode = mode_source(last, text_at(metadata, "nn_module_stack")),
          .function = function_in(frames, metadata),
          .is_of_instance_norm = contains(function, "instance_norm"),
          .is_of_dropout = contains(function, "dropout"),
          .uses_data = contains_any(last.code, {".data.", ".data[", ".data "})};
}

}  // namespace torchrig::detail

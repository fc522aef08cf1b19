#include "torchrig/exported/native_inputs.h"

#include <sys/utsname.h>

#include <charconv>
#include <ranges>

#include <ATen/Context.h>

#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/operators.h"

namespace torchrig::detail {
namespace {

std::string record_ending(const Pt2Archive& archive, std::string_view ending) {
  for (const std::string& name : archive.zip().names()) {
    if (name.starts_with("data/aotinductor/" + archive.name() + '/') && name.ends_with(ending))
      return name;
  }
  archive.damaged(concat("it has no ", ending));
}

// What lies between the first `start` and the next `end`.
std::optional<std::string_view> between(std::string_view text, std::string_view start,
                                        std::string_view end) {
  const size_t from = text.find(start);
  if (from == std::string_view::npos) return std::nullopt;
  text.remove_prefix(from + start.size());
  return text.substr(0, text.find(end));
}

std::optional<int64_t> number_after(std::string_view text, const std::string& start) {
  const std::string_view rest = between(text, start, "\n").value_or("");
  int64_t number = 0;
  return std::from_chars(rest.begin(), rest.end(), number).ec == std::errc() ? std::optional(number)
                                                                             : std::nullopt;
}

// "2L*s0, 4L, "
Shape shape_in(std::string_view list) {
  std::string text;
  for (const char c : list) {
    if (c != 'L' || text.empty() || std::isdigit(static_cast<unsigned char>(text.back())) == 0)
      text += c;
  }
  Shape shape;
  for (size_t start = 0, at = 0, depth = 0; at <= text.size(); ++at) {
    const char c = at < text.size() ? text[at] : ',';
    depth += c == '(' ? 1 : c == ')' ? -1 : 0;
    if (c != ',' || depth > 0) continue;
    if (text.find_first_not_of(' ', start) < at)
      shape.push_back(Size::parse(text.substr(start, at - start)));
    start = at + 1;
  }
  return shape;
}

void require_this_processor(const Json& metadata, const Pt2Archive& archive) {
  utsname system{};
  ::uname(&system);
  const std::string machine = metadata.value("AOTI_MACHINE", system.machine);
  const std::string instructions = metadata.value("AOTI_CPU_ISA", "");
  bool fits = machine == system.machine;
#ifdef __x86_64__
  fits = fits && (!has_word(instructions, "AVX512") || __builtin_cpu_supports("avx512f")) &&
         (!has_word(instructions, "AVX2") || __builtin_cpu_supports("avx2"));
#endif
  if (!fits) {
    fail_on(archive.path(), "it was compiled for another processor: ", escape(machine), ' ',
            escape(instructions), ". Compile it on this machine.");
  }
}

c10::DeviceType compiled_device(const Json& metadata, const Pt2Archive& archive) {
  const std::string name = metadata.value("AOTI_DEVICE_KEY", "cpu");
  if (name == "cpu") return c10::kCPU;
  if (name == "cuda" && at::hasCUDA() && at::getNumGPUs() > 0) return c10::kCUDA;
  if (name == "xpu" && at::hasXPU()) return c10::kXPU;
  fail_on(archive.path(), "it was compiled for the device ", quote(name),
          ", which is not available. Compile it for the CPU.");
}

// `check` is the body of the function that checks the input of that name.
ValueInfo type_in(std::string_view check, std::string_view source, DeclaredValues& declared) {
  const std::string name(between(check, "ConstantHandle ", " ").value_or(""));
  ValueInfo type{.name = name, .is_tensor = true};
  type.dtype = dtype_by_name(between(check, "aoti_torch_dtype_", "(").value_or(""))
                   .value_or(at::ScalarType::Undefined);
  const std::string_view asserted =
      between(source, concat("assert_size_stride(", name, ", {"), "\"").value_or("");
  type.sizes = shape_in(asserted.substr(0, asserted.find('}')));
  type.strides = shape_in(between(asserted, "{", "}").value_or(""));
  // An input that no kernel reads has no such assertion.
  for (size_t d = 0;
       asserted.empty() && check.find(concat(name, "_size[", d, ']')) != std::string::npos; ++d) {
    const auto fixed = number_after(
        check, concat("unmatched dim value at ", d, ", \"\n           << \"expected: "));
    type.sizes.push_back(fixed ? Size(*fixed) : Size::symbol(concat(name, '_', d)));
  }
  if (type.strides.size() != type.sizes.size()) type.strides = contiguous_strides(type.sizes);
  for (size_t d = 0; d < type.sizes.size(); ++d) {
    const std::string size = concat("if (", name, "_size[", d, "] ");
    declared.ranges[type.sizes[d].text()] = {number_after(check, size + "< ").value_or(0),
                                             number_after(check, size + "> ").value_or(INT64_MAX)};
  }
  return type;
}

}  // namespace

NativeInputs::NativeInputs(const Pt2Archive& archive) {
  archive.expecting_schema([&] {
    const Json metadata = archive.read_json_record(record_ending(archive, "wrapper_metadata.json"));
    device = compiled_device(metadata, archive);
    require_this_processor(metadata, archive);
  });
  const std::string source = archive.zip().read(record_ending(archive, "wrapper.cpp"));
  count =
      number_after(source, "steal_from_raw_handles_to_raii_handles(input_handles, ").value_or(0);
  for (size_t i = 0; i < std::min(count, source.size()); ++i) {
    const auto check = between(source, concat("static void check_input_", i, '('), "\n}\n");
    if (!check || check->find("ConstantHandle ") == std::string::npos) continue;
    tensors.inputs.push_back({"", type_in(*check, source, tensors)});
    if (!tensors.inputs.back().type.is_typed()) archive.damaged("an input has an unknown dtype");
  }
}

}  // namespace torchrig::detail

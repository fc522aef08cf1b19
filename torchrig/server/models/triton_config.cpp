// Triton's config.pbtxt. Each field is followed, or passed over since it changes no answer, or
// refuses the model.

#include <ATen/ATen.h>

#include "torchrig/graph/operators.h"
#include "torchrig/io/file.h"
#include "torchrig/io/json.h"
#include "torchrig/server/models/description.h"
#include "torchrig/server/models/text_proto.h"

namespace torchrig::detail {
namespace {

constexpr const char* kNotFollowed =
    "could change answers, and torchrig does not follow it. Take it out if the model does not need "
    "it";

// A message, which may have only the fields that are named.
class ConfigMessage {
 public:
  ConfigMessage(const TextField& field, std::string_view known) : field_(field) {
    for (const TextField& each : field.message()) {
      if (!has_word(known, each.name)) each.reject(kNotFollowed);
    }
  }

  std::vector<const TextField*> all(std::string_view name) const {
    std::vector<const TextField*> found;
    for (const TextField& each : field_.fields) {
      if (each.name == name) found.push_back(&each);
    }
    return found;
  }

  // Null if it is left out.
  const TextField* find(std::string_view name) const {
    const auto found = all(name);
    if (found.size() > 1) found[1]->reject("comes twice");
    return found.empty() ? nullptr : found[0];
  }

  const TextField& at(std::string_view name) const {
    const TextField* found = find(name);
    if (found == nullptr) field_.reject(concat("needs its ", name));
    return *found;
  }

  bool has_flag(std::string_view name) const { return find(name) != nullptr && at(name).flag(); }

  void refuse_flags(std::initializer_list<const char*> names) const {
    for (const char* name : names) {
      if (has_flag(name)) at(name).reject(kNotFollowed);
    }
  }

  at::ScalarType dtype() const {
    const TextField& field = at("data_type");
    if (!field.text().starts_with("TYPE_") || field.text() == "TYPE_STRING")
      field.reject("must be a type of numbers, such as TYPE_FP32");
    return dtype_named(field.text().substr(5));
  }

 private:
  const TextField& field_;
};

class ConfigReader {
 public:
  explicit ConfigReader(const TextField& root)
      : config_(root,
                "name platform backend runtime version_policy max_batch_size input output "
                "dynamic_batching sequence_batching default_model_filename parameters model_warmup "
                "model_transaction_policy optimization instance_group metric_tags model_metrics "
                "response_cache") {}

  Description read() {
    all_.is_tritons = true;
    require_our_backend();
    if (const TextField* size = config_.find("max_batch_size")) {
      all_.max_batch_size = size->integer();
      if (all_.max_batch_size < 0) size->reject("must be 0 or more");
    }
    const TextField* sequences = config_.find("sequence_batching");
    if (all_.max_batch_size > 0 &&
        (sequences != nullptr || config_.find("dynamic_batching") != nullptr))
      all_.max_batch = all_.max_batch_size;
    for (const TextField* input : config_.all("input")) read_input(*input);
    for (const TextField* output : config_.all("output")) read_output(*output);
    if (sequences != nullptr) read_sequences(*sequences);
    read_versions();
    if (const TextField* file = config_.find("default_model_filename")) {
      all_.filename = file->text();
      if (all_.filename.find_first_of("/\0", 0, 2) != std::string::npos)
        file->reject("must name a file in a version's folder");
    }
    const TextField* platform = config_.find("platform");
    all_.prefers_script = platform != nullptr && platform->text() == "pytorch_libtorch";
    all_.is_kept_warm = !config_.all("model_warmup").empty();
    return std::move(all_);
  }

 private:
  void require_our_backend() const {
    for (const char* name : {"platform", "backend", "runtime"}) {
      const TextField* field = config_.find(name);
      if (field != nullptr && !field->text().empty() &&
          !has_word("pytorch pytorch_libtorch torch_aoti libtriton_pytorch.so pytorch_export "
                    "pytorch_torchscript pytorch_aoti",
                    field->text()))
        field->reject(
            concat("is ", quote(field->text()), ", but torchrig runs only PyTorch's own files"));
    }
    if (const TextField* policy = config_.find("model_transaction_policy"))
      ConfigMessage(*policy, "decoupled").refuse_flags({"decoupled"});
    for (const TextField* each : config_.all("parameters")) {
      const std::string& key = ConfigMessage(*each, "key value").at("key").text();
      if (!has_word(
              "DISABLE_OPTIMIZED_EXECUTION INFERENCE_MODE DISABLE_CUDNN ENABLE_WEIGHT_SHARING "
              "ENABLE_CACHE_CLEANING INTER_OP_THREAD_COUNT INTRA_OP_THREAD_COUNT "
              "ENABLE_JIT_EXECUTOR "
              "ENABLE_JIT_PROFILING ENABLE_TENSOR_FUSER ENABLE_NVFUSER",
              key))
        each->reject(concat("has ", quote(key), ", which ", kNotFollowed));
    }
  }

  ServedShape shape_in(const ConfigMessage& message, const char* name) const {
    ServedShape shape(all_.max_batch_size > 0 ? 1 : 0, -1);
    for (const TextField* size : message.all(name)) {
      if (shape.emplace_back(size->integer()) < -1) size->reject("must be -1 or more");
    }
    return shape;
  }

  template <typename Port>
  void add_port(const ConfigMessage& tensor, std::optional<std::vector<Port>>& ports) const {
    tensor.refuse_flags({"is_shape_tensor", "is_non_linear_format_io", "allow_ragged_batch"});
    Port& port = (ports ? *ports : ports.emplace()).emplace_back();
    port.served = {tensor.at("name").text(), tensor.dtype(), shape_in(tensor, "dims")};
    for (const char* start : {"ARGS[", "KWARGS[", "RESULT"}) {
      if (port.served.name.starts_with(start) && port.served.name.find('[') != std::string::npos)
        tensor.at("name").reject(
            "follows the call's nesting, which torchrig does not. Use INPUT__N and OUTPUT__N");
    }
    if (const TextField* reshape = tensor.find("reshape")) {
      const ServedShape shape = shape_in(ConfigMessage(*reshape, "shape"), "shape");
      if (std::ranges::count(shape, -1) != std::ranges::count(port.served.shape, -1) ||
          c10::multiply_integers(shape) != c10::multiply_integers(port.served.shape))
        reshape->reject("must have as many elements as the dims, and as many free sizes");
      port.reshape = shape;
    }
    if constexpr (std::same_as<Port, InputPort>) port.is_optional = tensor.has_flag("optional");
  }

  void read_input(const TextField& field) {
    add_port({field,
              "name data_type format dims reshape optional is_shape_tensor is_non_linear_format_io "
              "allow_ragged_batch"},
             all_.inputs);
  }

  void read_output(const TextField& field) {
    add_port({field,
              "name data_type dims reshape label_filename is_shape_tensor is_non_linear_format_io"},
             all_.outputs);
  }

  void read_sequences(const TextField& field) {
    const ConfigMessage sequences(
        field,
        "direct oldest max_sequence_idle_microseconds control_input state iterative_sequence");
    sequences.refuse_flags({"iterative_sequence"});
    const TextField* idle = sequences.find("max_sequence_idle_microseconds");
    const int64_t time = idle != nullptr ? idle->integer() : 0;
    all_.sequence_idle_time = std::chrono::microseconds(
        time > 0 ? std::min<int64_t>(time, 1'000'000'000'000) : 1'000'000);
    for (const TextField* input : sequences.all("control_input")) read_control(*input);
    for (const TextField* state : sequences.all("state")) read_state(*state);
  }

  void read_control(const TextField& field) {
    using enum InputPort::Source;
    static const std::map<std::string, InputPort::Source> kinds{
        {"CONTROL_SEQUENCE_START", Start},
        {"CONTROL_SEQUENCE_END", End},
        {"CONTROL_SEQUENCE_READY", Ready},
        {"CONTROL_SEQUENCE_CORRID", SequenceId}};
    const ConfigMessage input(field, "name control");
    const ConfigMessage control(input.at("control"),
                                "kind int32_false_true fp32_false_true bool_false_true data_type");
    const TextField* kind = control.find("kind");
    if (kind != nullptr && !kinds.contains(kind->text())) kind->reject(kNotFollowed);
    InputPort port{{input.at("name").text(), at::kLong, shape_in(control, "")},
                   {},
                   kind != nullptr ? kinds.at(kind->text()) : Start};
    port.served.shape.push_back(1);
    if (port.source == SequenceId) port.served.dtype = control.dtype();
    for (const auto& [name, dtype] : {std::pair("int32_false_true", at::kInt),
                                      {"fp32_false_true", at::kFloat},
                                      {"bool_false_true", at::kBool}}) {
      std::vector<double> values;
      for (const TextField* each : control.all(name))
        values.push_back(dtype == at::kBool ? (each->flag() ? 1 : 0) : each->number());
      if (values.size() != 2) continue;
      port.off_and_on = at::tensor(values, at::kDouble).to(dtype);
      port.served.dtype = dtype;
    }
    if (port.source != SequenceId && !port.off_and_on.defined())
      field.reject("needs two values in int32_false_true, fp32_false_true or bool_false_true");
    all_.controls.push_back(std::move(port));
  }

  void read_state(const TextField& field) {
    const ConfigMessage state(field,
                              "input_name output_name data_type dims initial_state "
                              "use_same_buffer_for_input_output use_growable_memory");
    const TextField* initial = state.find("initial_state");
    ServedTensor first{
        state.at("input_name").text(), state.dtype(),
        shape_in(
            initial != nullptr ? ConfigMessage(*initial, "name data_type dims zero_data") : state,
            "dims")};
    std::replace(first.shape.begin() + (all_.max_batch_size > 0 ? 1 : 0), first.shape.end(), -1, 1);
    all_.state.push_back({first.name, state.at("output_name").text(), first});
  }

  void read_versions() {
    all_.versions.newest = 1;
    const TextField* field = config_.find("version_policy");
    if (field == nullptr) return;
    const ConfigMessage policy(*field, "all latest specific");
    if (field->fields.size() > 1) field->reject("may have only one of all, latest and specific");
    if (const TextField* latest = policy.find("latest")) {
      all_.versions.newest =
          std::max<int64_t>(0, ConfigMessage(*latest, "num_versions").at("num_versions").integer());
    } else if (!field->fields.empty()) {
      all_.versions.newest = SIZE_MAX;
    }
    if (const TextField* specific = policy.find("specific")) {
      std::vector<std::string>& only = all_.versions.only.emplace();
      for (const TextField* version : ConfigMessage(*specific, "versions").all("versions"))
        only.push_back(std::to_string(version->integer()));
    }
  }

  ConfigMessage config_;
  Description all_;
};

}  // namespace

Description Description::read_triton_config(const std::filesystem::path& path) {
  constexpr uint64_t kMostBytes = 1 << 20;
  const InputFile file(path);
  if (file.size() > kMostBytes)
    fail_on(path, "it is past the limit of ", format_bytes(kMostBytes), '.');
  const std::string text = read_edited_text(file);
  try {
    const TextField root = parse_text_proto(text);
    return ConfigReader(root).read();
  } catch (const Error& error) {
    fail_on(path, error.what());
  }
}

}  // namespace torchrig::detail

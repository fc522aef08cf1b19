#include "torchrig/server/program_file.h"

#include <ATen/ATen.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include "torchrig/io/formats.h"
#include "torchrig/io/pt2_archive.h"
#include "torchrig/pool/script_state.h"
#include "torchrig/server/index_check.h"
#include "torchrig/server/script_writes.h"

namespace torchrig::detail {
namespace {

// A number travels as a tensor of one.
std::vector<ServedTensor> served_tensors(const std::vector<ExportedValue>& values) {
  std::vector<ServedTensor> all;
  for (const ExportedValue& value : values) {
    if (value.fixed) continue;
    ServedTensor& served = all.emplace_back(value.name, value.dtype);
    for (const ExportedSize& size : value.shape)
      served.shape.push_back(size.is_dynamic() ? -1 : size.min);
    if (!value.is_tensor) served.shape = {1};
  }
  return all;
}

c10::ArrayRef<c10::Argument> script_arguments(const torch::jit::Module& script) {
  return c10::ArrayRef(script.get_method("forward").function().getSchema().arguments()).slice(1);
}

bool is_number_type(const c10::TypePtr& type) {
  return type->isSubtypeOf(*c10::NumberType::get()) || type->kind() == c10::TypeKind::BoolType;
}

std::shared_ptr<torch::jit::Module> load_script(const std::filesystem::path& path,
                                                at::Device device) {
  std::shared_ptr<torch::jit::Module> script;
  try {
    script = std::make_shared<torch::jit::Module>(torch::jit::load(path, device));
  } catch (const std::exception& error) {
    if (kind_of(error) == Error::Kind::System) throw;
    static_cast<void>(InputFile(path));  // Throws if it is the system that keeps the file from us.
    fail_on(path,
            "it is not a whole TorchScript module, and weights alone cannot be served. Export the "
            "model with torch.export.save. LibTorch says: ",
            escape(reason(error).substr(0, 300)));
  }
  if (!script->find_method("forward")) fail_on(path, "its module has no forward().");
  for (const c10::Argument& argument : script_arguments(*script)) {
    if (!argument.default_value() && !is_number_type(argument.type()) &&
        !c10::TensorType::get()->isSubtypeOf(*argument.type()))
      fail_on(path, "its input ", quote(argument.name()), " is a ", argument.type()->repr_str(),
              ". Only tensors and numbers can be served.");
  }
  return script;
}

c10::IValue number_in(const at::Tensor& tensor, const c10::Argument& argument) {
  const c10::TypeKind kind = argument.type()->kind();
  if (tensor.numel() != 1 || (kind == c10::TypeKind::IntType && tensor.is_floating_point()))
    bad_request("The input ", quote(argument.name()), " must be one ", argument.type()->repr_str(),
                '.');
  if (kind == c10::TypeKind::FloatType) return tensor.item<double>();
  if (kind == c10::TypeKind::IntType) return tensor.item<int64_t>();
  return kind == c10::TypeKind::BoolType ? c10::IValue(tensor.item<bool>()) : tensor.item();
}

}  // namespace

bool ProgramFile::is_native() const {
  if (is_script()) return false;
  const auto file = std::make_shared<const InputFile>(path);
  if (sniff(*file) != Format::Zip) return false;
  const ZipArchive zip(file);
  return Pt2Archive::is_in(zip) && Pt2Archive(zip, Pt2Archive::programs_in(zip)[0]).is_native();
}

LoadedProgram::LoadedProgram(const ProgramFile& file, at::Device device, bool same_in_eval)
    : device_(device), is_native_(file.is_native()) {
  if (file.is_script()) {
    script_ = load_script(file.path, device);
  } else {
    exported_ = load_exported(file.path, {.load_weights = false,
                                          .trust_native_code = file.trusts_native_code,
                                          .same_in_eval = same_in_eval});
  }
}

ModuleView LoadedProgram::module() const {
  return script_ ? ModuleView(*script_) : ModuleView(exported_);
}

void LoadedProgram::find_own_tensors() {
  std::vector<at::Tensor> all = persistent_tensors(ModuleTree(module()));
  if (!script_ && !is_native_) {
    ExportedFacts facts = facts_of(*exported_, device_);
    std::ranges::move(facts.constants, std::back_inserter(all));
    written_ = std::move(facts.written);
    keeps_rows_apart_ = facts.why_rows_may_mix.empty();
  }
  watch_ = WriteWatch(all);
}

bool LoadedProgram::changes_itself() const {
  return !written_.empty() || changes_attributes(module());
}

ServedSignature LoadedProgram::signature() const {
  if (!script_) return {served_tensors(exported_->inputs()), served_tensors(exported_->outputs())};
  ServedSignature signature;
  for (const c10::Argument& argument : script_arguments(*script_)) {
    if (!argument.default_value()) signature.inputs.push_back({argument.name(), at::kFloat, {-1}});
  }
  const c10::TypePtr result =
      script_->get_method("forward").function().getSchema().returns().at(0).type();
  const auto tuple = result->cast<c10::TupleType>();
  for (size_t i = 0; tuple && i < tuple->elements().size(); ++i)
    signature.outputs.push_back({concat("output.", i), at::kFloat, {-1}});
  if (result->kind() == c10::TypeKind::TensorType)
    signature.outputs.push_back({"output", at::kFloat, {-1}});
  return signature;
}

int64_t LoadedProgram::most_rows() const {
  int64_t most = INT64_MAX;
  for (const ExportedValue& input : script_ ? std::vector<ExportedValue>() : exported_->inputs()) {
    if (!input.fixed)
      most = std::min(most, input.is_tensor && !input.shape.empty() && input.shape[0].is_dynamic()
                                ? input.shape[0].max
                                : 1);
  }
  return most;
}

FlatInputs LoadedProgram::flat_inputs(const Tensors& inputs, at::Device device) const {
  FlatInputs flat;
  if (is_native_) {
    for (const at::Tensor& input : inputs) flat.values.emplace_back(input.to(device));
    return flat;
  }
  auto next = inputs.begin();
  for (const ExportedValue& input : exported_->inputs()) {
    if (!input.fixed && next == inputs.end())
      fail("The model takes more inputs than its signature has.");
    flat.values.push_back(input.fixed       ? *input.fixed
                          : input.is_tensor ? c10::IValue(next++->to(device))
                                            : next++->item());
  }
  return flat;
}

void LoadedProgram::check(const Tensors& inputs) const {
  if (script_) return;
  FlatInputs flat = flat_inputs(inputs, at::kCPU);
  flat.only_checks = true;
  try {
    exported_(std::move(flat));
  } catch (const Error& error) {
    bad_request(error.what());
  }
}

TensorsByName LoadedProgram::call_unwatched(const Tensors& inputs) const {
  const IndexCheck indices(device_);
  if (script_) {
    const auto arguments = script_arguments(*script_);
    std::vector<c10::IValue> stack;
    stack.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      stack.push_back(i < arguments.size() && is_number_type(arguments[i].type())
                          ? number_in(inputs[i], arguments[i])
                          : inputs[i].to(device_));
    return outputs_in(script_->forward(std::move(stack)));
  }
  const c10::IValue results = exported_(flat_inputs(inputs, device_));
  TensorsByName outputs;
  for (size_t i = 0; i < exported_->outputs().size(); ++i) {
    const ExportedValue& output = exported_->outputs()[i];
    if (output.fixed) continue;
    for (auto& entry : outputs_in(results.toTupleRef().elements()[i]))
      outputs.emplace_back(output.name, std::move(entry.second));
  }
  return outputs;
}

TensorsByName LoadedProgram::call(const Tensors& inputs, const BeforeWrite& before_write) const {
  const c10::InferenceMode inference;
  const torch::jit::GraphOptimizerEnabledGuard plain_graphs(false);
  if (script_) return watch_.run([&] { return call_unwatched(inputs); }, before_write);
  if (!written_.empty() && !before_write) throw WritesToItself();
  std::ranges::for_each(written_, std::cref(before_write));
  return watch_.with_copies_of_own(call_unwatched(inputs));
}

}  // namespace torchrig::detail

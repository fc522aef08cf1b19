#include "torchrig/server/scheduling/binding.h"

#include <charconv>
#include <numeric>

#include <ATen/ATen.h>

#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

using Source = InputPort::Source;

bool fits_served(const at::Tensor& tensor, at::ScalarType dtype, const ServedShape& shape) {
  return tensor.scalar_type() == dtype &&
         std::ranges::equal(tensor.sizes(), shape, [](int64_t size, int64_t wanted) {
           return wanted < 0 || size == wanted;
         });
}

at::Tensor reshaped(const at::Tensor& tensor, const ServedShape& from, ServedShape to) {
  auto next = to.begin();
  for (size_t d = 0; d < from.size(); ++d) {
    if (from[d] >= 0) continue;
    next = std::find(next, to.end(), -1);
    if (next != to.end()) *next = tensor.sizes()[d];
  }
  return tensor.reshape(to);
}

// Triton's raw request, whose shape follows from its length.
TensorsByName from_raw_bytes(const at::Tensor& bytes, const Binding& binding) {
  const std::vector<ServedTensor> inputs = binding.client_inputs();
  if (inputs.size() != 1 || binding.takes_others || !binding.inputs[0].has_type)
    bad_request("A raw request needs a model with one input of a known type. Send JSON first.");
  auto [name, dtype, shape] = inputs[0];
  if (binding.max_batch_size > 0 || (std::ranges::count(shape, -1) > 1 && shape[0] < 0))
    shape[0] = 1;
  const auto free = std::ranges::count(shape, -1);
  const int64_t unit =
      std::abs(c10::multiply_integers(shape)) * static_cast<int64_t>(at::elementSize(dtype));
  if (free > 1 || unit == 0 || (free == 0 ? bytes.numel() != unit : bytes.numel() % unit != 0)) {
    bad_request("The ", bytes.numel(), " raw bytes do not make one ",
                describe_served(dtype, inputs[0].shape), ". Send JSON first, with the shape.");
  }
  std::ranges::replace(shape, -1, bytes.numel() / unit);
  return {{name, (dtype == at::kBool ? bytes.ne(0) : bytes.view(dtype)).view(shape)}};
}

at::Tensor checked_input(at::Tensor tensor, const InputPort& port) {
  const auto& [name, dtype, shape] = port.served;
  if (!port.has_type) return tensor;
  // Triton's clients cannot send an empty shape.
  if (shape.empty() && tensor.sizes() == at::IntArrayRef{1}) tensor = tensor[0];
  if (!fits_served(tensor, dtype, shape)) {
    bad_request("The input ", quote(name), " is ",
                describe_served(tensor.scalar_type(), tensor.sizes()), ", but the model takes ",
                describe_served(dtype, shape), '.');
  }
  return port.reshape ? reshaped(tensor, shape, *port.reshape) : tensor;
}

at::Tensor sequence_input(const InputPort& port, const Request& request, int64_t rows) {
  const SequenceStep step = request.step.value_or(SequenceStep());
  if (port.source == Source::State && request.state) {
    if (const at::Tensor* kept = find_tensor(request.state->pairs, port.served.name)) return *kept;
  }
  ServedShape shape = port.served.shape;
  if (!shape.empty() && shape[0] < 0) shape[0] = std::max<int64_t>(rows, 1);
  std::ranges::replace(shape, -1, 0);
  if (port.source == Source::State) return at::zeros(shape, port.served.dtype);
  if (port.source != Source::SequenceId) {
    const bool is_on =
        port.source == Source::Start ? step.starts : port.source != Source::End || step.ends;
    return port.off_and_on[is_on ? 1 : 0].expand(shape).contiguous();
  }
  int64_t id = 0;
  const std::string_view text = step.id;
  if (const auto [end, error] = std::from_chars(text.begin(), text.end(), id);
      error != std::errc() || end != text.end() || id < 0 ||
      (at::elementSize(port.served.dtype) < 8 && id > INT32_MAX))
    bad_request("The model takes the sequence_id as a number that fits ",
                datatype_name(port.served.dtype), '.');
  return at::full(shape, id, port.served.dtype);
}

// Before anything is made for each row. A request can have many rows and no data.
void require_few_rows(const Binding& binding, int64_t rows) {
  if (binding.max_batch_size > 0 && (rows < 1 || rows > binding.max_batch_size))
    bad_request("All inputs must have one first size, from 1 to the model's max_batch_size of ",
                binding.max_batch_size, '.');
  double bytes = 0;
  for (const InputPort& port : binding.inputs) {
    const auto& [name, dtype, shape] = port.served;
    if (port.source == Source::Client || shape.empty() || shape[0] >= 0) continue;
    bytes +=
        std::abs(std::accumulate(shape.begin(), shape.end(),
                                 static_cast<double>(at::elementSize(dtype)), std::multiplies()));
  }
  if (rows > 1 && bytes * static_cast<double>(rows) > static_cast<double>(binding.most_state_bytes))
    throw StatusError(Status::TooLarge, "The state for ", rows, " rows would be past the limit of ",
                      format_bytes(binding.most_state_bytes),
                      ". Send fewer, or raise the server's --max-state.");
}

[[noreturn]] void reject_input(const Binding& binding, const char* fault, const std::string& name,
                               const char* more = "") {
  std::vector<std::string> all;
  for (const InputPort& port : binding.inputs) {
    const auto& [own, dtype, shape] = port.served;
    if (port.source == Source::Client)
      all.push_back(quote(own) + (port.has_type ? " as " + describe_served(dtype, shape) : ""));
  }
  bad_request("The request ", fault, quote(name), more, ". The model takes ", comma_list(all, 50),
              '.');
}

}  // namespace

Binding Binding::of(const ServedSignature& signature) {
  Binding binding{.inputs = {}, .outputs = {}, .counts_outputs = true};
  for (const ServedTensor& input : signature.inputs) binding.inputs.push_back({input, input.name});
  for (const ServedTensor& output : signature.outputs)
    binding.outputs.push_back({output, binding.outputs.size()});
  return binding;
}

std::vector<ServedTensor> Binding::client_inputs() const {
  std::vector<ServedTensor> all;
  for (const InputPort& port : inputs) {
    if (port.source == Source::Client) all.push_back(port.served);
  }
  return all;
}

bool Binding::has_state() const {
  return std::ranges::any_of(inputs,
                             [](const auto& port) { return port.source != Source::Client; }) ||
         std::ranges::any_of(outputs, [](const auto& port) { return !port.state.empty(); });
}

TensorsByName Binding::arrange(const Request& request) const {
  const bool is_raw = request.inputs.size() == 1 && request.inputs[0].first.empty();
  const TensorsByName decoded =
      is_raw ? from_raw_bytes(request.inputs[0].second, *this) : TensorsByName();
  const TensorsByName& given = is_raw ? decoded : request.inputs;
  const int64_t rows = rows_of(given);
  TensorsByName all(inputs.size());
  for (const auto& [name, tensor] : given) {
    if (find_tensor(given, name) != &tensor) reject_input(*this, "has the input ", name, " twice");
    const auto port = std::ranges::find_if(inputs, [&name = name](const InputPort& each) {
      return each.source == Source::Client && each.served.name == name;
    });
    if (port != inputs.end()) {
      all[port - inputs.begin()] = {port->target, checked_input(tensor, *port)};
    } else if (takes_others && std::ranges::count(inputs, name, &InputPort::target) == 0) {
      all.emplace_back(name, tensor);
    } else {
      reject_input(*this, "has the unknown input ", name);
    }
  }
  require_few_rows(*this, rows);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].source != Source::Client)
      all[i] = {inputs[i].target, sequence_input(inputs[i], request, rows)};
    if (!all[i].second.defined() && !inputs[i].is_optional)
      reject_input(*this, "lacks the input ", inputs[i].served.name);
  }
  std::erase_if(all, [](const auto& input) { return !input.second.defined(); });
  return all;
}

TensorsByName Binding::present(TensorsByName given, TensorsByName& pairs) const {
  const auto miscounted = [&] {
    return StatusError(Status::ModelFailed, "The model gave ", given.size(),
                       " outputs, but its signature has ", outputs.size(), '.');
  };
  if (counts_outputs && given.size() != outputs.size()) throw miscounted();
  TensorsByName shown;
  std::vector<bool> has_port(given.size());
  for (const OutputPort& port : outputs) {
    const auto& [name, dtype, shape] = port.served;
    size_t place =
        std::ranges::find(given, name, &TensorsByName::value_type::first) - given.begin();
    if (place == given.size()) place = port.place.value_or(place);
    if (place >= given.size())
      throw StatusError(Status::ModelFailed, "The model gave no output for ", quote(name), '.');
    at::Tensor tensor = given[place].second;
    has_port[place] = true;
    const ServedShape& made = port.reshape ? *port.reshape : shape;
    if (tensor.dim() == 0 && made == ServedShape{1}) tensor = tensor.view(1);
    if (port.has_type && !fits_served(tensor, dtype, made)) {
      throw StatusError(Status::ModelFailed, "The output ", quote(name), " is ",
                        describe_served(tensor.scalar_type(), tensor.sizes()),
                        ", but the model's signature says ", describe_served(dtype, made), '.');
    }
    if (!port.state.empty()) {
      std::erase_if(pairs, [&](const auto& pair) { return pair.first == port.state; });
      // A part of a batch would keep all of it.
      pairs.emplace_back(port.state,
                         tensor.storage().nbytes() > tensor.nbytes() ? tensor.clone() : tensor);
    }
    if (port.is_shown)
      shown.emplace_back(name, port.reshape ? reshaped(tensor, made, shape) : tensor);
  }
  for (size_t i = 0; shows_others && i < given.size(); ++i) {
    if (!has_port[i]) shown.push_back(std::move(given[i]));
  }
  return shown;
}

void require_servable(const ServedSignature& signature) {
  for (const auto* tensors : {&signature.inputs, &signature.outputs}) {
    std::unordered_set<std::string> names;
    for (const auto& [name, dtype, shape] : *tensors) {
      if (name.empty() || !names.insert(name).second)
        fail("The name ", quote(name), " is empty, or comes twice in the signature.");
      if (datatype_name(dtype).empty())
        fail(quote(name), " is ", dtype_name(dtype),
             ", which the protocol lacks. Have the model convert it.");
      if (signature.max_batch > 1 && (shape.empty() || shape[0] >= 0))
        fail("With a max_batch above 1, the first size of ", quote(name), " must be free, as -1.");
    }
  }
  if (signature.max_batch < 1) fail("max_batch must be 1 or more.");
}

}  // namespace torchrig::detail

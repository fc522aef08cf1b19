#include <charconv>

#include <ATen/ATen.h>
#include <ATen/Dispatch_v2.h>

#include "torchrig/core/tensors.h"
#include "torchrig/server/http/inference_bodies.h"

namespace torchrig::detail {
namespace {

// With the fewest digits that read back as the same value. JSON has no words for those that are not
// finite, so they get Python's and JavaScript's.
template <typename Element>
char* write_number(char* at, Element value) {
  constexpr size_t kLongest = 30;
  const auto word = [&](std::string_view text) { return std::ranges::copy(text, at).out; };
  if constexpr (std::is_same_v<Element, bool>) {
    return word(value ? "true" : "false");
  } else if constexpr (std::is_integral_v<Element>) {
    return std::to_chars(at, at + kLongest, value).ptr;
  } else {
    const std::conditional_t<std::is_same_v<Element, double>, double, float> number = value;
    if (std::isfinite(number)) return std::to_chars(at, at + kLongest, number).ptr;
    return word(std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
  }
}

template <typename Element>
void append_numbers(const at::Tensor& tensor, std::string& text) {
  std::array<char, 32> digits{};
  for (const Element value : std::span(tensor.const_data_ptr<Element>(), tensor.numel())) {
    char* end = write_number(digits.data(), value);
    *end++ = ',';
    text.append(digits.data(), end - digits.data());
  }
}

// Each answer has several names, and Json's serialiser takes long to set up.
std::string json_string(const std::string& text) {
  const bool is_plain = std::ranges::all_of(
      text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
  return is_plain ? '"' + text + '"' : json_text(text);
}

// Each list ends in a comma until it is closed.
void close_list(std::string& text) {
  if (text.back() == ',') text.pop_back();
  text += ']';
}

void append_output(const std::string& name, const at::Tensor& tensor, bool is_binary,
                   std::string& text) {
  const std::string_view datatype = datatype_name(tensor.scalar_type());
  text += R"({"name":)" + json_string(name) + R"(,"datatype":")";
  text += datatype;
  text += R"(","shape":[)";
  for (const int64_t size : tensor.sizes()) text += std::to_string(size) + ',';
  close_list(text);
  if (is_binary) {
    text += R"(,"parameters":{"binary_data_size":)" + std::to_string(tensor.nbytes()) + "}},";
    return;
  }
  text += R"(,"data":[)";
  AT_DISPATCH_V2(tensor.scalar_type(), "encode",
                 AT_WRAP([&] { append_numbers<scalar_t>(tensor, text); }), AT_EXPAND(AT_ALL_TYPES),
                 AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool, at::kHalf, at::kBFloat16);
  close_list(text);
  text += "},";
}

const at::Tensor& output_named(const std::string& name, const TensorsByName& outputs) {
  std::vector<std::string> names;
  for (const auto& [own, tensor] : outputs) {
    if (own == name) return tensor;
    names.push_back(quote(own));
  }
  bad_request("The model has no output ", quote(name), ". It has ", comma_list(names, 20), '.');
}

// With its comma. An integer's bound is from its dtype alone.
int64_t most_bytes_as_text(at::ScalarType dtype) {
  if (at::isFloatingType(dtype)) return dtype == at::kDouble ? 25 : 16;
  return dtype == at::kBool ? 6 : 2 + (3 * static_cast<int64_t>(at::elementSize(dtype)));
}

std::vector<AnswerForm::Output> wanted_outputs(const AnswerForm& form,
                                               const TensorsByName& outputs) {
  std::vector<AnswerForm::Output> wanted = form.outputs;
  for (size_t i = 0; i < outputs.size() && form.outputs.empty(); ++i)
    wanted.push_back({outputs[i].first, form.all_binary});
  return wanted;
}

}  // namespace

std::string json_text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

HttpReply error_reply(int status, std::string_view message) {
  return {
      .status = status, .body = json_text({{"error", message}}), .fault = {{std::string(message)}}};
}

int64_t most_reply_bytes(const AnswerForm& form, const TensorsByName& outputs) {
  int64_t bytes = 0;
  std::unordered_set<std::string> seen;
  for (const auto& [name, is_binary] : wanted_outputs(form, outputs)) {
    if (!seen.insert(name).second)
      bad_request("The request asks for the output ", quote(name), " twice.");
    const at::Tensor& tensor = output_named(name, outputs);
    const at::ScalarType dtype = tensor.scalar_type();
    if (datatype_name(dtype).empty())
      throw StatusError(Status::ModelFailed, "The output ", quote(name), " is ", dtype_name(dtype),
                        ", which the protocol lacks. Have the model convert it.");
    bytes +=
        512 + (tensor.numel() * (is_binary ? tensor.element_size() : most_bytes_as_text(dtype)));
  }
  return bytes;
}

HttpReply encode_reply(const AnswerForm& form, const std::string& model, const std::string& version,
                       const TensorsByName& outputs) {
  HttpReply reply{.body = R"({"model_name":)" + json_string(model) + R"(,"model_version":)" +
                          json_string(version)};
  // Pages that stay untouched take no memory, and a string that grew would be there twice.
  reply.body.reserve(most_reply_bytes(form, outputs));
  if (form.id) reply.body += R"(,"id":)" + json_string(*form.id);
  reply.body += R"(,"outputs":[)";
  std::vector<at::Tensor> binary;
  for (const auto& [name, is_binary] : wanted_outputs(form, outputs)) {
    const at::Tensor tensor = output_named(name, outputs).contiguous();
    append_output(name, tensor, is_binary, reply.body);
    if (is_binary) binary.push_back(tensor);
  }
  close_list(reply.body);
  reply.body += '}';
  if (binary.empty()) return reply;
  reply.content_type = "application/octet-stream";
  reply.headers = concat("Inference-Header-Content-Length: ", reply.body.size(), "\r\n");
  for (const at::Tensor& tensor : binary)
    reply.body.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  return reply;
}

}  // namespace torchrig::detail

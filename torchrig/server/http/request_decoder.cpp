#include <charconv>
#include <cstring>

#include <ATen/ATen.h>
#include <ATen/Dispatch_v2.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include "torchrig/server/http/inference_bodies.h"
#include "torchrig/server/http/text_tensors.h"

// "data" may come before the datatype and the shape. So a first pass keeps all but the data, and
// notes where that is. A second reads each array straight into its tensor.
namespace torchrig::detail {
namespace {

constexpr size_t kMaxRequestNesting = kMaxServedDimensions + 4;
constexpr size_t kMaxValuesBesideData = 20'000;
constexpr size_t kMaxTextBytes = 4096;
// Also for a shape such as [10^15, 0], which has no data, but might make a model allocate.
constexpr int64_t kMaxElements = int64_t{1} << 31;
constexpr unsigned kJsonFlags =
    rapidjson::kParseNumbersAsStringsFlag | rapidjson::kParseNanAndInfFlag;

template <typename Number>
std::optional<Number> whole_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// Makes the request's JSON, with an empty binary value in place of each array of data.
// NOLINTBEGIN(*-identifier-naming): RapidJSON chooses these names.
class OutlineReader : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, OutlineReader> {
 public:
  explicit OutlineReader(std::string_view text) : stream_(text.data(), text.size()) {}

  Json read() {
    const rapidjson::ParseResult result =
        rapidjson::Reader().Parse<kJsonFlags | rapidjson::kParseValidateEncodingFlag>(stream_,
                                                                                      *this);
    if (!result)
      bad_request("The body is not JSON, at byte ", result.Offset(), ": ",
                  rapidjson::GetParseError_En(result.Code()));
    if (stream_.Tell() != stream_.size_)
      bad_request("The body has more after its JSON, from byte ", stream_.Tell(), '.');
    return std::move(root_);
  }

  bool Null() { return add(nullptr); }
  bool Bool(bool value) { return add(value); }
  bool String(const char* text, unsigned size, bool /*copy*/) {
    return in_data() ? count() : add(short_text(text, size));
  }
  bool RawNumber(const char* text, unsigned size, bool /*copy*/) {
    if (in_data()) return count();
    if (const auto integer = whole_number<int64_t>({text, size})) return add(*integer);
    // A sequence's id may have all 64 bits.
    const auto large = whole_number<uint64_t>({text, size});
    return large && key_ == "sequence_id" ? add(*large)
                                          : add(whole_number<double>({text, size}).value_or(0));
  }
  bool Key(const char* text, unsigned size, bool /*copy*/) {
    key_ = short_text(text, size);
    if (!in_data() && open_.back()->contains(key_))
      bad_request("The body has the key ", quote(key_), " twice in one object.");
    return true;
  }
  bool StartObject() { return open(Json::object()); }
  bool StartArray() {
    if (in_data() || open_.size() != 3 || !open_.back()->is_object() || key_ != "data")
      return open(Json::array());
    data_ = &((*open_.back())["data"] = Json::binary({}));
    start_ = stream_.Tell() - 1;
    count_ = 0;
    data_depth_ = 1;
    return true;
  }
  bool EndObject(unsigned /*count*/) { return EndArray(0); }
  bool EndArray(unsigned /*count*/) {
    if (!in_data()) {
      open_.pop_back();
    } else if (--data_depth_ == 0) {
      arrays.emplace(data_, Array{start_, count_});
    }
    return true;
  }

  struct Array {
    size_t start;
    int64_t count;
  };
  std::map<const Json*, Array> arrays;

 private:
  static std::string short_text(const char* text, size_t size) {
    if (size > kMaxTextBytes)
      bad_request("A text in the body is past the limit of ", kMaxTextBytes, " bytes.");
    return {text, size};
  }

  bool in_data() const { return data_depth_ > 0; }
  bool count() { return ++count_ > 0; }

  bool add(Json value) {
    if (in_data()) return count();
    if (++values_ > kMaxValuesBesideData)
      bad_request("The body is past the limit of ", kMaxValuesBesideData,
                  " values beside its data.");
    if (open_.empty()) {
      last_ = &(root_ = std::move(value));
    } else {
      last_ = &(open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_]);
      *last_ = std::move(value);
    }
    return true;
  }

  bool open(Json container) {
    if (open_.size() + data_depth_ >= kMaxRequestNesting)
      bad_request("The body nests past the limit of ", kMaxRequestNesting, " levels.");
    if (in_data()) return ++data_depth_ > 0;
    add(std::move(container));
    open_.push_back(last_);
    return true;
  }

  rapidjson::MemoryStream stream_;
  Json root_;
  std::vector<Json*> open_;
  Json* last_ = nullptr;
  std::string key_;
  size_t values_ = 0;
  const Json* data_ = nullptr;
  size_t data_depth_ = 0;
  size_t start_ = 0;
  int64_t count_ = 0;
};

// Fills a tensor from an array that has as many values, flat or nested in its shape.
template <typename Element>
class DataReader : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, DataReader<Element>> {
 public:
  DataReader(const std::string& name, const at::Tensor& tensor)
      : name_(name), tensor_(tensor), next_(tensor.data_ptr<Element>()) {}

  void read(std::string_view text) {
    rapidjson::MemoryStream stream(text.data(), text.size());
    rapidjson::Reader().Parse<kJsonFlags | rapidjson::kParseStopWhenDoneFlag>(stream, *this);
  }

  bool Default() {
    reject("something that is no number");
    return false;
  }
  bool Bool(bool value) {
    return put(
        std::is_same_v<Element, bool> ? std::optional(static_cast<Element>(value)) : std::nullopt,
        value ? "true" : "false");
  }
  bool RawNumber(const char* text, unsigned size, bool /*copy*/) {
    return put(parse({text, size}), {text, size});
  }
  bool StartArray() {
    deepest_ = std::max(deepest_, ++depth_);
    return true;
  }
  bool EndArray(unsigned count) {
    const bool is_nested = deepest_ > 1;
    if (is_nested && (depth_ > tensor_.dim() || count != tensor_.size(depth_ - 1) ||
                      (value_depth_ != 0 && value_depth_ != tensor_.dim())))
      reject_nesting();
    --depth_;
    return true;
  }

 private:
  static std::optional<Element> parse(std::string_view text) {
    if constexpr (std::is_same_v<Element, bool>) {
      return text == "0" || text == "1" ? std::optional(text == "1") : std::nullopt;
    } else if constexpr (std::is_integral_v<Element>) {
      return whole_number<Element>(text.ends_with(".0") ? text.substr(0, text.size() - 2) : text);
    } else {
      if constexpr (std::is_same_v<Element, float>) {
        if (const auto exact = whole_number<float>(text)) return exact;
      }
      // What is too small becomes 0, and what is too large is refused.
      const auto wide = whole_number<double>(text);
      const auto narrow = static_cast<Element>(wide.value_or(0));
      return wide && std::isinf(*wide) == std::isinf(static_cast<double>(narrow))
                 ? std::optional(narrow)
                 : std::nullopt;
    }
  }

  bool put(std::optional<Element> value, std::string_view text) {
    if (!value) reject(quote(text));
    if (value_depth_ != 0 && value_depth_ != depth_) reject_nesting();
    value_depth_ = depth_;
    *next_++ = *value;
    return true;
  }

  [[noreturn]] void reject(const std::string& what) const {
    bad_request("The data of ", quote(name_), " has ", what, " where a value of ",
                datatype_name(tensor_.scalar_type()), " is expected.");
  }
  [[noreturn]] void reject_nesting() const {
    bad_request("The data of ", quote(name_), " must be flat, or nested as its shape ",
                tensor_.sizes(), " says.");
  }

  const std::string& name_;
  const at::Tensor& tensor_;
  Element* next_;
  int64_t depth_ = 0;
  int64_t deepest_ = 0;
  int64_t value_depth_ = 0;
};
// NOLINTEND(*-identifier-naming)

// A member of one of these kinds. If it may be left out, it then is null.
const Json& member(const Json& object, const char* key, bool (Json::*is_right)() const,
                   const char* expected, const std::string& owner, bool is_needed = true) {
  static const Json none;
  if (!object.is_object() && (is_needed || !object.is_null()))
    bad_request(owner, " must be a JSON object.");
  const auto found = object.find(key);
  if (!is_needed && (found == object.end() || found->is_null())) return none;
  if (found == object.end() || !((*found).*is_right)())
    bad_request(owner, " needs \"", key, "\" as ", expected, '.');
  return *found;
}

const Json& parameter(const Json& object, const char* key, bool (Json::*is_right)() const,
                      const char* expected, const std::string& owner) {
  return member(member(object, "parameters", &Json::is_object, "an object", owner, false), key,
                is_right, expected, owner, false);
}

class RequestDecoder {
 public:
  RequestDecoder(std::string_view json, std::string_view binary)
      : json_(json), binary_(binary), reader_(json) {}

  InferBody decode() {
    const Json root = reader_.read();
    const std::string owner = "The request";
    InferBody body;
    auto& [request, form, timeout_us, text] = body;
    TextsByName texts;
    for (const Json& input : member(root, "inputs", &Json::is_array, "a list of tensors", owner)) {
      if (input.is_object() && input.value("datatype", Json()) == "BYTES") {
        texts.push_back(decode_texts(input));
      } else {
        request.inputs.push_back(decode_input(input));
      }
    }
    if (!binary_.empty())
      bad_request("The body has ", binary_.size(),
                  " bytes of binary data that no input's binary_data_size accounts for.");
    if (const Json& id = member(root, "id", &Json::is_string, "text", owner, false); !id.is_null())
      form.id = id.get<std::string>();
    form.all_binary =
        parameter(root, "binary_data_output", &Json::is_boolean, "true or false", owner) == true;
    request.step = decode_step(root, owner);
    if (const Json& level =
            parameter(root, "priority", &Json::is_number_integer, "a whole number", owner);
        !level.is_null() && level > 0)
      request.priority = level.get<uint64_t>();
    if (const Json& time =
            parameter(root, "timeout", &Json::is_number_integer, "whole microseconds", owner);
        !time.is_null())
      timeout_us = std::clamp<int64_t>(time.get<int64_t>(), 0, int64_t{1} << 50);
    for (const Json& output : member(root, "outputs", &Json::is_array, "a list", owner, false))
      form.outputs.push_back(decode_output(output, form.all_binary));
    if (texts.empty()) return body;

    if (!request.inputs.empty() || request.step)
      bad_request("A request with BYTES can have no other inputs, and no sequence_id.");
    text = text_request_of(std::move(texts));
    text->truncates =
        parameter(root, "truncate", &Json::is_boolean, "true or false", owner) == true;
    if (const Json& name = parameter(root, "prompt_name", &Json::is_string, "text", owner);
        !name.is_null())
      text->prompt_name = name;
    return body;
  }

 private:
  static std::optional<SequenceStep> decode_step(const Json& root, const std::string& owner) {
    const auto has_flag = [&](const char* key) {
      return parameter(root, key, &Json::is_boolean, "true or false", owner) == true;
    };
    const bool starts = has_flag("sequence_start");
    const bool ends = has_flag("sequence_end");
    const Json& id =
        parameter(root, "sequence_id", &Json::is_primitive, "a whole number or text", owner);
    // Triton's clients send 0 or an empty text for none.
    if (id.is_null() || id == 0 || id == Json("")) {
      if (starts || ends)
        bad_request("sequence_start and sequence_end need a sequence_id that is not 0 or empty.");
      return std::nullopt;
    }
    if (!id.is_string() && !id.is_number_integer())
      bad_request("The sequence_id must be text, or a whole number of 64 bits.");
    // A text keeps its quotes, so that 7 and "7" are two ids.
    return SequenceStep{id.dump(), starts, ends};
  }

  static AnswerForm::Output decode_output(const Json& output, bool all_binary) {
    const std::string owner = "Each output";
    const std::string name = member(output, "name", &Json::is_string, "text", owner);
    const Json& is_binary =
        parameter(output, "binary_data", &Json::is_boolean, "true or false", owner);
    for (const char* key : {"classification", "shared_memory_region"}) {
      if (output.value("parameters", Json()).contains(key))
        bad_request("The server has no \"", key, "\". Ask for the plain output ", quote(name), '.');
    }
    return {name, is_binary.is_null() ? all_binary : is_binary.get<bool>()};
  }

  static std::vector<int64_t> decode_shape(const Json& input, const std::string& owner) {
    const Json& sizes = member(input, "shape", &Json::is_array, "a list of sizes", owner);
    if (sizes.size() > kMaxServedDimensions)
      bad_request(owner, " is past the limit of ", kMaxServedDimensions, " dimensions.");
    std::vector<int64_t> shape;
    int64_t elements = 1;
    for (const Json& size : sizes) {
      const bool is_size = size.is_number_integer() && size >= 0 && size <= kMaxElements;
      elements *= is_size ? std::max<int64_t>(size.get<int64_t>(), 1) : 1;
      if (!is_size || elements > kMaxElements)
        bad_request(owner, " has the shape ", escape(json_text(sizes).substr(0, 200)),
                    ". Sizes are whole numbers from 0 on, with a product of at most ", kMaxElements,
                    '.');
      shape.push_back(size);
    }
    return shape;
  }

  std::pair<std::string, at::Tensor> decode_input(const Json& input) {
    const std::string name = member(input, "name", &Json::is_string, "text", "Each input");
    if (name.empty()) bad_request("Each input needs a name that is not empty.");
    const std::string owner = "The input " + quote(name);
    const at::ScalarType dtype =
        dtype_named(member(input, "datatype", &Json::is_string, "text, such as FP32", owner)
                        .get_ref<const std::string&>());
    const std::vector<int64_t> shape = decode_shape(input, owner);
    const int64_t count = c10::multiply_integers(shape);
    const Json& bytes =
        parameter(input, "binary_data_size", &Json::is_number_integer, "a number of bytes", owner);
    if (!bytes.is_null()) {
      if (input.contains("data"))
        bad_request(owner, " has both \"data\" and a binary_data_size. Give one.");
      return {name, take_binary(owner, dtype, shape, bytes)};
    }
    const auto [start, given] =
        reader_.arrays.at(&member(input, "data", &Json::is_binary, "a list of numbers", owner));
    if (given != count)
      bad_request(owner, " has ", given, " values, but its shape ", at::IntArrayRef(shape),
                  " needs ", count, '.');
    const at::Tensor tensor = at::empty(shape, dtype);
    const std::string_view text = json_.substr(start);
    AT_DISPATCH_V2(dtype, "decode", AT_WRAP([&] { DataReader<scalar_t>(name, tensor).read(text); }),
                   AT_EXPAND(AT_ALL_TYPES), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool,
                   at::kHalf, at::kBFloat16);
    return {name, tensor};
  }

  TextsByName::value_type decode_texts(const Json& input) {
    const std::string name = member(input, "name", &Json::is_string, "text", "Each input");
    const std::string owner = "The input " + quote(name);
    const std::vector<int64_t> shape = decode_shape(input, owner);
    const int64_t count = c10::multiply_integers(shape);
    if (shape.empty() || count != shape[0] || count < 1 ||
        std::cmp_greater(count, TextRequest::kMostTexts))
      bad_request(owner, " is BYTES, so its shape must be [N] or [N, 1], with 1 to ",
                  TextRequest::kMostTexts, " texts.");
    const Json& bytes =
        parameter(input, "binary_data_size", &Json::is_number_integer, "a number of bytes", owner);
    if (bytes.is_null()) {
      const auto [start, given] =
          reader_.arrays.at(&member(input, "data", &Json::is_binary, "a list of texts", owner));
      if (given != count)
        bad_request(owner, " has ", given, " values, but its shape needs ", count, '.');
      return {name, texts_in_json(json_.substr(start), owner)};
    }
    if (input.contains("data") || bytes < 0 || bytes > binary_.size())
      bad_request(owner, " needs either \"data\", or a binary_data_size within the ",
                  binary_.size(), " bytes that are left after the JSON.");
    const std::string_view own = binary_.substr(0, bytes);
    binary_.remove_prefix(own.size());
    return {name, texts_in_binary(own, count, owner)};
  }

  at::Tensor take_binary(const std::string& owner, at::ScalarType dtype, at::IntArrayRef shape,
                         int64_t given) {
    const size_t bytes = c10::multiply_integers(shape) * at::elementSize(dtype);
    if (std::cmp_not_equal(given, bytes))
      bad_request(owner, " has a binary_data_size of ", given, ", but ", datatype_name(dtype), ' ',
                  shape, " needs ", bytes, '.');
    if (bytes > binary_.size())
      bad_request(owner, " needs ", bytes, " bytes after the JSON, but ", binary_.size(),
                  " are left. Inference-Header-Content-Length must give the JSON's length.");
    const std::string_view data = binary_.substr(0, bytes);
    binary_.remove_prefix(bytes);
    if (dtype == at::kBool && data.find_first_not_of("\0\1", 0, 2) != std::string_view::npos)
      bad_request(owner, " is BOOL, so each of its bytes must be 0 or 1.");
    at::Tensor tensor = at::empty(shape, dtype);
    if (bytes > 0) std::memcpy(tensor.data_ptr(), data.data(), bytes);
    return tensor;
  }

  std::string_view json_;
  std::string_view binary_;
  OutlineReader reader_;
};

}  // namespace

InferBody decode_request(const std::string& body, const std::string& json_bytes) {
  const size_t length =
      json_bytes.empty() ? body.size() : whole_number<size_t>(json_bytes).value_or(SIZE_MAX);
  if (length > body.size())
    bad_request("Inference-Header-Content-Length is ", quote(json_bytes),
                ", but must be the length of the JSON in the body's ", body.size(), " bytes.");
  if (length == 0 && !json_bytes.empty()) {
    const at::Tensor bytes = at::empty({std::ssize(body)}, at::kByte);
    std::ranges::copy(body, static_cast<char*>(bytes.data_ptr()));
    return {{.model = {}, .inputs = {{"", bytes}}}, {.id = {}, .outputs = {}, .all_binary = true}};
  }
  std::string_view json = std::string_view(body).substr(0, length);
  // A file that an editor on Windows saved, sent with `curl -d @FILE`.
  if (json.starts_with("\xef\xbb\xbf")) json.remove_prefix(3);
  return RequestDecoder(json, std::string_view(body).substr(length)).decode();
}

}  // namespace torchrig::detail

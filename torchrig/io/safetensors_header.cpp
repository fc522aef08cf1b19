#include "torchrig/io/safetensors_header.h"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

namespace torchrig::detail {
namespace {

// NOLINTBEGIN(readability-identifier-naming): RapidJSON names these methods.

// The header's bytes, and then zeros.
class HeaderStream {
 public:
  using Ch = char;

  HeaderStream(const InputFile& file, uint64_t length) : file_(file), length_(length) { refill(); }

  char Peek() const { return piece_[at_]; }
  char Take() {
    const char c = piece_[at_];
    if (at_ == piece_.size()) return c;
    if (++at_ == piece_.size()) refill();
    return c;
  }
  size_t Tell() const { return start_ + at_; }

  // Only for parsing in place.
  static char* PutBegin() { return nullptr; }
  static void Put(char /*c*/) {}
  static size_t PutEnd(char* /*begin*/) { return 0; }

 private:
  void refill() {
    start_ += std::exchange(at_, 0);
    piece_ = file_.read(8 + start_, std::min<uint64_t>(length_ - start_, 256 << 10));
  }

  const InputFile& file_;
  uint64_t length_;
  uint64_t start_ = 0;
  size_t at_ = 0;
  std::string piece_;
};

// Depth 1 is in the header, 2 in an entry, and 3 in one of its lists.
class HeaderHandler : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, HeaderHandler> {
 public:
  HeaderHandler(const std::filesystem::path& path, const std::function<void(HeaderEntry&)>& take)
      : path_(path), take_(take) {}

  bool Key(const char* text, rapidjson::SizeType length, bool /*copy*/) {
    if (depth_ == 2) key_.assign(text, length);
    if (depth_ != 1) return true;
    entry_ = {{text, length}, {}, {}, {}};
    in_metadata_ = entry_.name == "__metadata__";
    return true;
  }

  bool String(const char* text, rapidjson::SizeType length, bool /*copy*/) {
    if (depth_ != 2) return Default();
    if (in_metadata_) {
      metadata.insert_or_assign(metadata.end(), key_, std::string(text, length));
    } else if (key_ == "dtype") {
      entry_.dtype.assign(text, length);
    }
    return true;
  }

  bool Uint(unsigned number) { return Uint64(number); }
  bool Uint64(uint64_t number) {
    if (list_ == nullptr || number > INT64_MAX) return Default();
    if (list_->size() <= kMaxDimensions) list_->push_back(static_cast<int64_t>(number));
    return true;
  }
  bool Null() { return (depth_ == 1 && in_metadata_) || Default(); }

  // A value that the format has no use for.
  bool Default() {
    if (depth_ < 2 || in_metadata_) {
      fail_on(
          path_, "its header is damaged: ", quote(entry_.name), " must be ",
          in_metadata_ ? "an object of strings." : "an object with a dtype, a shape and offsets.");
    }
    if (depth_ == 2 && key_ == "dtype")
      fail_on(path_, "its header is damaged: the dtype of ", quote(entry_.name), " must be text.");
    if (std::exchange(list_, nullptr) != nullptr) field()->reset();
    return true;
  }

  bool StartObject() { return (depth_ < 2 || Default()) && descend(); }
  bool EndObject(rapidjson::SizeType /*members*/) {
    if (--depth_ == 1 && !in_metadata_) take_(entry_);
    return true;
  }
  bool StartArray() {
    Default();
    if (depth_ == 2 && field() != nullptr) list_ = &field()->emplace();
    return descend();
  }
  bool EndArray(rapidjson::SizeType /*items*/) {
    list_ = nullptr;
    --depth_;
    return true;
  }

  std::map<std::string, std::string> metadata;

 private:
  std::optional<Dimensions>* field() {
    return key_ == "shape" ? &entry_.shape : key_ == "data_offsets" ? &entry_.offsets : nullptr;
  }

  bool descend() {
    if (++depth_ > kMaxNesting)
      fail_on(path_, "its JSON nests past the limit of ", kMaxNesting, '.');
    return true;
  }

  const std::filesystem::path& path_;
  const std::function<void(HeaderEntry&)>& take_;
  HeaderEntry entry_;
  std::string key_;
  Dimensions* list_ = nullptr;
  size_t depth_ = 0;
  bool in_metadata_ = false;
};

// NOLINTEND(readability-identifier-naming)

}  // namespace

std::map<std::string, std::string> parse_safetensors_header(
    const InputFile& file, uint64_t length, const std::function<void(HeaderEntry&)>& take) {
  file.require(8, length);
  HeaderStream stream(file, length);
  HeaderHandler handler(file.path(), take);
  const rapidjson::ParseResult result =
      rapidjson::Reader().Parse<rapidjson::kParseValidateEncodingFlag>(stream, handler);
  if (result.IsError()) {
    fail_on(file.path(), "its JSON is damaged at byte ", 8 + result.Offset(), ": ",
            rapidjson::GetParseError_En(result.Code()), " Get a fresh copy of the file.");
  }
  return std::move(handler.metadata);
}

}  // namespace torchrig::detail

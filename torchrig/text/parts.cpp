#include "torchrig/text/parts.h"

#include <iomanip>

namespace torchrig::detail {
namespace {

// NOLINTNEXTLINE(misc-no-recursion): the file's nesting has a limit.
void add_steps(const Json& part, const char* key, std::vector<const Json*>& steps) {
  constexpr size_t kMostSteps = 64;
  if (part.at("type") == "Sequence") {
    for (const Json& step : part.at(key)) add_steps(step, key, steps);
  } else {
    steps.push_back(&part);
  }
  if (steps.size() > kMostSteps) fail("its ", key, " are past the limit of ", kMostSteps, '.');
}

}  // namespace

void Vocabulary::add(std::string token, int32_t id, std::optional<std::string> form) {
  const std::string& own = storage_.emplace_back(std::move(token));
  ids_[own] = id;
  tokens_[id] = form ? &storage_.emplace_back(std::move(*form)) : &own;
  ++count_;
  end_id_ = std::max(end_id_, int64_t{id} + 1);
}

const std::string* Vocabulary::token_of(int64_t id) const {
  const auto found = tokens_.find(id);
  return found != tokens_.end() ? found->second : nullptr;
}

std::vector<const Json*> steps_of(const Json& part, const char* key) {
  std::vector<const Json*> steps;
  if (!part.is_null()) add_steps(part, key, steps);
  return steps;
}

void refuse_part(const char* kind, const Json& step) {
  fail("it has the ", kind, ' ', quote(step.at("type").get<std::string>()),
       ", which torchrig does not know. Tokenize with the `tokenizers` package, and pass the ids.");
}

int32_t read_token_id(const Json& value) {
  constexpr int32_t kMost = 1 << 30;
  if (!value.is_number_unsigned() || value.get<uint64_t>() > kMost)
    fail("it has an id that is no whole number from 0 to ", kMost, ". Get a fresh copy of it.");
  return value;
}

void require_bounded_growth(size_t before, size_t after) {
  constexpr size_t kMostTimes = 64;
  if (after > kMostTimes * (before + 64))
    fail("The tokenizer makes a text more than ", kMostTimes,
         " times as long. Get a fresh copy of its file.");
}

std::string byte_token(unsigned char byte) {
  return concat("<0x", std::hex, std::uppercase, std::setw(2), std::setfill('0'), int{byte}, '>');
}

char32_t character_for_byte(unsigned char byte) {
  // Those that do not print are numbered from 256, in their order.
  if (byte <= ' ') return 256 + byte;
  if (byte >= 0x7f && byte <= 0xa0) return 256 + 33 + (byte - 0x7f);
  return byte == 0xad ? 256 + 33 + 34 : byte;
}

}  // namespace torchrig::detail

#include "torchrig/text/framing.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

namespace torchrig::detail {
namespace {

Framing::Slots read_template(const Json& step, const char* key, size_t texts) {
  constexpr size_t kMostSlots = 64;
  Framing::Slots slots;
  for (const Json& item : step.at(key)) {
    const bool is_text = item.contains("Sequence");
    const Json& fields = item.at(is_text ? "Sequence" : "SpecialToken");
    const std::string name = fields.at("id");
    Framing::Slot& slot = slots.emplace_back(std::nullopt);
    slot.type_id = read_token_id(fields.at("type_id"));
    if (is_text) slot.text = name == "A" ? 0 : 1;
    if (slot.text >= texts || slots.size() > kMostSlots)
      fail("its template for \"", key, "\" has too many parts. Get a fresh copy of it.");
    if (is_text) continue;
    for (const Json& id : step.at("special_tokens").at(name).at("ids"))
      slot.ids.push_back(read_token_id(id));
  }
  return slots;
}

// How many tokens each text keeps.
std::vector<size_t> kept_lengths(const std::vector<TokenIds>& texts, size_t room, Truncation way) {
  const size_t first = texts[0].size();
  const size_t second = texts.size() > 1 ? texts[1].size() : 0;
  if (first + second <= room) return {first, second};
  if (room == 0) return {0, 0};
  if (way == Truncation::LongestFirst) {
    const size_t shorter = std::min({first, second, room / 2});
    return first > second ? std::vector{room - shorter, shorter}
                          : std::vector{shorter, room - shorter};
  }
  const size_t whole = way == Truncation::OnlyFirst ? second : first;
  if (whole >= room)
    fail("The text that may not be cut has ", whole, " tokens, and there is room for ", room,
         " in all. Raise max_length, or use Truncation::LongestFirst.");
  return way == Truncation::OnlyFirst ? std::vector{room - whole, whole}
                                      : std::vector{whole, room - whole};
}

void truncate_texts(std::vector<TokenIds>& texts, int64_t most, int64_t special,
                    const EncodeOptions& options) {
  if (most < special)
    fail("max_length is ", most, ", but the special tokens alone are ", special, ". Raise it.");
  const std::vector<size_t> kept = kept_lengths(texts, most - special, options.truncation);
  for (size_t i = 0; TokenIds& ids : texts) {
    const auto extra = static_cast<int64_t>(ids.size() - kept[i++]);
    const auto start = options.truncate_left ? ids.begin() : ids.end() - extra;
    ids.erase(start, start + extra);
  }
}

}  // namespace

void Framing::read(const Json& part) {
  int templates = 0;
  for (const Json* step : steps_of(part, "processors")) {
    const std::string type = step->at("type");
    // It changes only the offsets.
    if (type == "ByteLevel") continue;
    if (++templates > 1) refuse_part("second post-processor", *step);
    if (type == "TemplateProcessing") {
      single_ = read_template(*step, "single", 1);
      pair_ = read_template(*step, "pair", 2);
    } else if (type == "BertProcessing" || type == "RobertaProcessing") {
      const TokenIds start{read_token_id(step->at("cls").at(1))};
      const TokenIds end{read_token_id(step->at("sep").at(1))};
      pair_ = single_ = {{{}, start}, {0}, {{}, end}};
      const int64_t second = type == "BertProcessing" ? 1 : 0;
      if (second == 0) pair_.push_back({{}, end});
      pair_.insert(pair_.end(), {{1, {}, second}, {{}, end, second}});
    } else {
      refuse_part("post-processor", *step);
    }
  }
}

Encoding Framing::frame(std::vector<TokenIds> texts, const EncodeOptions& options) const {
  const Slots& slots = texts.size() == 1 ? single_ : pair_;
  if (options.max_length) {
    int64_t special = 0;
    for (const Slot& slot : slots) special += options.add_special_tokens ? std::ssize(slot.ids) : 0;
    truncate_texts(texts, *options.max_length, special, options);
  }
  Encoding all;
  for (const Slot& slot : slots) {
    if (!slot.text && !options.add_special_tokens) continue;
    const TokenIds& ids = slot.text ? texts[*slot.text] : slot.ids;
    all.ids.insert(all.ids.end(), ids.begin(), ids.end());
    all.type_ids.resize(all.ids.size(), slot.type_id);
  }
  return all;
}

TokenBatch padded_batch(std::span<const Encoding> rows, const EncodeOptions& options,
                        int64_t pad_id) {
  int64_t length = 0;
  for (const Encoding& row : rows) length = std::max(length, std::ssize(row.ids));
  const std::array shape{std::ssize(rows), length};
  TokenBatch batch{at::full(shape, options.pad_id.value_or(pad_id), at::kLong),
                   at::zeros(shape, at::kLong), at::zeros(shape, at::kLong)};
  for (int64_t i = 0; const auto& [ids, type_ids] : rows) {
    const int64_t start = (i++ * length) + (options.pad_left ? length - std::ssize(ids) : 0);
    std::ranges::copy(ids, batch.input_ids.data_ptr<int64_t>() + start);
    std::fill_n(batch.attention_mask.data_ptr<int64_t>() + start, ids.size(), 1);
    std::ranges::copy(type_ids, batch.token_type_ids.data_ptr<int64_t>() + start);
  }
  return batch;
}

}  // namespace torchrig::detail

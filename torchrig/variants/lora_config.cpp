#include "torchrig/variants/lora_config.h"

#include <algorithm>
#include <cmath>
#include <regex>

#include "torchrig/graph/operators.h"
#include "torchrig/io/file.h"

namespace torchrig::detail {
namespace {

using NameMatcher = std::function<bool(const std::string&)>;

constexpr const char* kFollowedOptions =
    "alpha_pattern bias exclude_modules fan_in_fan_out init_lora_weights layers_pattern "
    "layers_to_transform lora_alpha lora_bias modules_to_save peft_type r rank_pattern "
    "target_modules use_dora use_rslora";
// These are about training, or count only beside an option that is refused.
constexpr const char* kHarmlessOptions =
    "astra_config auto_mapping base_model_name_or_path corda_config eva_config inference_mode "
    "loftq_config lora_dropout lora_ga_config megatron_core peft_version qalora_group_size "
    "revision "
    "runtime_config task_type";

Json option_in(const Json& json, const char* key, const Json& usual = {}) {
  const auto found = json.find(key);
  return found != json.end() && !found->is_null() ? *found : usual;
}

bool flag_in(const Json& json, const char* key) {
  const Json flag = option_in(json, key, false);
  if (!flag.is_boolean()) fail(quote(key), " must be true or false.");
  return flag;
}

std::vector<std::string> names_in(const Json& json, const char* key) {
  const Json list = option_in(json, key, Json::array());
  if (list.is_string()) return {list.get<std::string>()};
  if (!list.is_array() || !std::ranges::all_of(list, &Json::is_string))
    fail(quote(key), " must be a list of names.");
  return list;
}

std::regex regex_in(const char* key, const std::string& pattern) {
  // The compiler recurses, and so would a matcher that backtracks, for any time.
  constexpr size_t kLongestPattern = 4000;
#ifdef __GLIBCXX__
  constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
  constexpr auto kSyntax = std::regex::ECMAScript;
#endif
  try {
    if (pattern.size() <= kLongestPattern) return std::regex(pattern, kSyntax);
  } catch (const std::regex_error&) {  // NOLINT(bugprone-empty-catch): its text says little.
  }
  fail(quote(key), " has the pattern ", quote(pattern),
       ", which is too long, or needs more than ECMAScript's regular expressions without "
       "back-references. List the layers by name.");
}

NameMatcher whole_match(const char* key, const std::string& pattern) {
  return [regex = regex_in(key, pattern)](const std::string& name) {
    return std::regex_match(name, regex);
  };
}

// Whether a pattern matches the last parts of a name.
NameMatcher match_of_end(const char* key, const std::string& pattern) {
  if (pattern.find_first_of("\\^$*+?()[]{}|") != std::string::npos)
    return whole_match(key, "(.*\\.)?(" + pattern + ')');
  // Some ways to initialise write a pattern for each layer, and compiling those would be slow.
  return [pattern](const std::string& name) {
    const size_t start = name.size() - std::min(name.size(), pattern.size());
    return (start == 0 || name[start - 1] == '.') &&
           std::ranges::equal(name.substr(start), pattern,
                              [](char own, char wanted) { return wanted == '.' || own == wanted; });
  };
}

// One pattern for the whole name, or a list of its last parts.
NameMatcher modules_in(const Json& json, const char* key) {
  if (const Json value = option_in(json, key); value.is_string()) return whole_match(key, value);
  return [ends = names_in(json, key)](const std::string& name) {
    return std::ranges::any_of(
        ends, [&](const std::string& end) { return name == end || name.ends_with('.' + end); });
  };
}

// Whether a name has one of the numbers of layers_to_transform.
NameMatcher chosen_layers(const Json& json) {
  Json numbers = option_in(json, "layers_to_transform", Json::array());
  if (numbers.is_number_integer()) numbers = Json::array({numbers});
  if (!numbers.is_array() || !std::ranges::all_of(numbers, &Json::is_number_integer))
    fail("\"layers_to_transform\" must be a number, or a list of them.");
  if (numbers.empty()) return [](const std::string&) { return true; };
  std::vector<NameMatcher> lists;
  for (const std::string& pattern : names_in(json, "layers_pattern"))
    lists.push_back(match_of_end("layers_pattern", pattern));
  if (lists.empty())
    lists.emplace_back([](const std::string& list) { return list.find('.') != std::string::npos; });
  return [numbers, lists](const std::string& name) {
    // The first number that follows the name of a list.
    for (const NameMatcher& is_list : lists) {
      for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
        const size_t end = name.find_first_not_of("0123456789", dot + 1);
        if (end == std::string::npos || end == dot + 1 || name[end] != '.' ||
            !is_list(name.substr(0, dot)))
          continue;
        return std::ranges::any_of(numbers, [&](const Json& number) {
          return number.dump() == name.substr(dot + 1, end - dot - 1);
        });
      }
    }
    return false;
  };
}

std::vector<std::pair<NameMatcher, double>> numbers_by_pattern(const std::string& text,
                                                               const Json& json, const char* key,
                                                               const char* usual_key) {
  const bool is_rank = std::string_view(usual_key) == "r";
  const auto checked = [&](const char* name, const auto& number) {
    if (is_rank ? !number.is_number_integer() || number < 1 || number > 1 << 20
                : !number.is_number())
      fail(quote(name), " must have ", is_rank ? "whole numbers from 1 on." : "numbers.");
    return number.template get<double>();
  };
  std::vector<std::pair<NameMatcher, double>> all;
  const Json patterns = option_in(json, key, Json::object());
  if (!patterns.is_object()) fail(quote(key), " must have a number for each pattern.");
  if (!patterns.empty()) {
    // Their order counts, and a Json does not keep that.
    const auto in_order = nlohmann::ordered_json::parse(text).at(key);
    for (const auto& [pattern, number] : in_order.items())
      all.emplace_back(match_of_end(key, pattern), checked(key, number));
  }
  all.emplace_back([](const std::string&) { return true; },
                   checked(usual_key, option_in(json, usual_key, 8)));
  return all;
}

void require_followed(const Json& json) {
  if (!json.is_object()) fail("it must be an object, as peft writes it.");
  if (const Json type = option_in(json, "peft_type"); type != "LORA")
    fail("its \"peft_type\" is ", type.is_string() ? quote(type.get<std::string>()) : "missing",
         ", but only \"LORA\" is followed. Merge another kind of adapter into its model, and "
         "export that.");
  for (const auto& [key, value] : json.items()) {
    if (!value.empty() && value != false && !has_word(kFollowedOptions, key) &&
        !has_word(kHarmlessOptions, key))
      fail(
          "it sets ", quote(key),
          ", which torchrig does not follow. Train without it, or merge the adapter into its model "
          "and export that.");
  }
  const Json start = option_in(json, "init_lora_weights", true);
  if (!start.is_boolean() &&
      !(start.is_string() && has_word("eva gaussian orthogonal", lower_case(start))))
    fail("its \"init_lora_weights\" is ",
         start.is_string() ? quote(start.get<std::string>()) : "no name",
         ", with which peft changes the base's weights or the update. Save it as plain LoRA, with "
         "path_initial_model_for_weight_conversion, or merge it into its model.");
}

double first_number(const std::vector<std::pair<NameMatcher, double>>& all,
                    const std::string& name) {
  return std::ranges::find_if(all, [&](const auto& each) { return each.first(name); })->second;
}

}  // namespace

LoraConfig LoraConfig::read(const std::filesystem::path& path) {
  return {read_edited_text(InputFile(path)), path};
}

LoraConfig::LoraConfig(std::string text, const std::filesystem::path& path)
    : text_(std::move(text)) {
  const Json json = parse_json(text_, path);
  try {
    require_followed(json);
    use_dora = flag_in(json, "use_dora");
    lora_bias = flag_in(json, "lora_bias");
    fan_in_fan_out = flag_in(json, "fan_in_fan_out");
    use_rslora_ = flag_in(json, "use_rslora");
    if (use_dora && lora_bias) fail("peft does not allow \"lora_bias\" with \"use_dora\".");
    ranks_ = numbers_by_pattern(text_, json, "rank_pattern", "r");
    alphas_ = numbers_by_pattern(text_, json, "alpha_pattern", "lora_alpha");
    modules_to_save_ = names_in(json, "modules_to_save");
    read_choice_of_layers(json);
  } catch (const Error& error) {
    fail_on(path, error.what());
  }
}

void LoraConfig::read_choice_of_layers(const Json& json) {
  is_excluded_ = modules_in(json, "exclude_modules");
  const Json given = option_in(json, "target_modules");
  // For these peft knows the layers by the model's class, and the adapter's tensors show them.
  if (given.is_null() || given == "all-linear") {
    is_target_ = [](const std::string&) { return true; };
  } else if (given.is_string()) {
    is_target_ = modules_in(json, "target_modules");
  } else {
    is_target_ = [whole = names_in(json, "target_modules"),
                  has_end = modules_in(json, "target_modules"),
                  is_chosen = chosen_layers(json)](const std::string& name) {
      return std::ranges::count(whole, name) > 0 || (has_end(name) && is_chosen(name));
    };
  }
}

bool LoraConfig::targets(const std::string& layer) const {
  return is_target_(layer) && !is_excluded_(layer) &&
         std::ranges::none_of(modules_to_save_, [&](const std::string& saved) {
           return ('.' + layer + '.').find('.' + saved + '.') != std::string::npos;
         });
}

int64_t LoraConfig::rank_of(const std::string& layer) const {
  return std::lround(first_number(ranks_, layer));
}

double LoraConfig::scale_of(const std::string& layer) const {
  const double rank = first_number(ranks_, layer);
  return first_number(alphas_, layer) / (use_rslora_ ? std::sqrt(rank) : rank);
}

bool LoraConfig::saves_whole(const std::string& module) const {
  return std::ranges::any_of(modules_to_save_, [&](const std::string& saved) {
    return ('.' + module).ends_with('.' + saved);
  });
}

}  // namespace torchrig::detail

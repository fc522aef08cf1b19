#include "torchrig/server/models/method_binding.h"

#include <charconv>
#include <set>

// A described name meets the model's by being the same, else by Triton's ending "__N", and else by
// its position among those that are left.
namespace torchrig::detail {
namespace {

constexpr int64_t kUsualBatch = 64;

std::optional<size_t> index_in_name(std::string_view name) {
  const size_t mark = name.rfind("__");
  if (mark == std::string_view::npos) return std::nullopt;
  size_t index = 0;
  const auto [end, error] = std::from_chars(name.begin() + mark + 2, name.end(), index);
  return error == std::errc() && end == name.end() ? std::optional(index) : std::nullopt;
}

// "cache" is the start of itself and of "cache.0", but not of "caches".
bool is_start_of(const std::string& start, const std::string& name) {
  return name == start || name.starts_with(start + '.');
}

bool is_container(const MethodFacts::Input& input) {
  return input.is_dict || input.is_list;
}

// Sets the targets of described inputs.
void aim_inputs(std::vector<InputPort>& ports, const MethodFacts& facts, bool is_tritons) {
  const auto& own = facts.inputs;
  const bool takes_keys =
      std::ranges::count_if(own, &MethodFacts::Input::is_dict) == 1 && own[0].is_dict;
  const bool takes_items = own.size() == 1 && own[0].is_list;
  std::set<std::string> taken;
  const auto aim = [&](InputPort& port, const std::string& target) {
    if (!taken.insert(target).second)
      fail("two of its described inputs are the model's ", quote(target),
           ". Name each after its argument.");
    port.target = target;
  };
  const auto name_at = [&](const InputPort& port, size_t place) {
    if (takes_items) return concat(own[0].served.name, '.', place);
    if (place >= own.size())
      fail("it takes ", own.size(), " inputs, so the described ", quote(port.served.name),
           " has no place.");
    return own[place].served.name;
  };
  for (InputPort& port : ports) {
    const std::string& name = port.served.name;
    const bool is_own = std::ranges::any_of(own, [&](const MethodFacts::Input& input) {
      return is_container(input) ? name.starts_with(input.served.name + '.')
                                 : name == input.served.name;
    });
    if (is_own || takes_keys) {
      aim(port, name);
    } else if (const auto place = index_in_name(name)) {
      aim(port, name_at(port, *place));
    }
  }
  // If one name says nothing, Triton goes by position for all.
  const bool has_plain_name = std::ranges::count(ports, "", &InputPort::target) > 0;
  for (size_t i = 0; is_tritons && has_plain_name && i < ports.size(); ++i) {
    if (!ports[i].target.empty() && ports[i].target != name_at(ports[i], i))
      fail("the name of its input ", quote(ports[i].served.name),
           " and its position in config.pbtxt "
           "point to different arguments. Name all inputs after their arguments, or all with __N.");
  }
  size_t next = 0;
  for (InputPort& port : ports) {
    for (; port.target.empty(); ++next) {
      if (!taken.contains(name_at(port, next))) aim(port, name_at(port, next));
    }
  }
  for (const MethodFacts::Input& input : own) {
    if (!input.is_optional && !is_container(input) && !taken.contains(input.served.name))
      fail("it takes ", quote(input.served.name), ", but its description lists no input for that.");
  }
}

class MethodBinder {
 public:
  MethodBinder(const MethodFacts& facts, ProgramFile::Kind kind, const Description& description)
      : facts_(facts), kind_(kind), description_(description) {}

  // `used` gets the names of the pairs that this method has.
  void bind(ServedMethod& method, std::set<std::string>& used) {
    const bool is_described = facts_.is_main && description_.inputs;
    add_inputs(is_described);
    add_outputs();
    for (const Description::StatePair& pair : description_.state) {
      if (add_state_input(pair, is_described)) used.insert("input " + pair.input);
      if (add_state_output(pair)) used.insert("output " + pair.output);
    }
    if (facts_.is_main) {
      for (const InputPort& control : description_.controls) add_input(control, is_described);
      binding_.max_batch_size = description_.max_batch_size;
    }
    if (kind_ == ProgramFile::Kind::Native) {
      for (size_t i = 0; InputPort& port : binding_.inputs)
        port.target = std::to_string(index_in_name(port.served.name).value_or(i++));
    } else if (is_described) {
      aim_inputs(binding_.inputs, facts_, description_.is_tritons);
    }
    method.outputs = shown_outputs();
    method.binding = std::move(binding_);
    choose_batching(method);
  }

 private:
  void add_inputs(bool is_described) {
    if (is_described) {
      binding_.inputs = description_.inputs.value_or(binding_.inputs);
      return;
    }
    for (const MethodFacts::Input& input : facts_.inputs) {
      binding_.takes_others = binding_.takes_others || is_container(input);
      if (!is_container(input)) {
        binding_.inputs.push_back({input.served, input.served.name, InputPort::Source::Client,
                                   facts_.has_types, input.is_optional});
      }
    }
  }

  void add_outputs() {
    binding_.shows_others = !(facts_.is_main && description_.outputs);
    if (binding_.shows_others) return;
    binding_.outputs = description_.outputs.value_or(binding_.outputs);
    const bool has_plain_name = std::ranges::any_of(
        binding_.outputs, [](const OutputPort& port) { return !index_in_name(port.served.name); });
    for (size_t i = 0; i < binding_.outputs.size(); ++i) {
      OutputPort& port = binding_.outputs[i];
      port.place = index_in_name(port.served.name).value_or(i);
      if (has_plain_name && port.place != i)
        fail("the name of its output ", quote(port.served.name),
             " and its position in the description differ. End all of their names with __N, or "
             "none.");
    }
    binding_.counts_outputs = !description_.is_tritons && description_.state.empty();
  }

  // In place of the client's input of that name, if there is one.
  void add_input(InputPort port, bool is_described) {
    port.target = is_described ? "" : port.served.name;
    const auto same = std::ranges::find_if(binding_.inputs, [&](const InputPort& each) {
      return each.served.name == port.served.name;
    });
    (same != binding_.inputs.end() ? *same : binding_.inputs.emplace_back()) = std::move(port);
  }

  bool add_state_input(const Description::StatePair& pair, bool is_described) {
    bool has_it = false;
    for (InputPort& port : binding_.inputs) {
      if (!is_start_of(pair.input, port.served.name)) continue;
      if (!pair.first && !port.has_type)
        fail("the state ", quote(pair.input),
             R"( needs a "datatype" and a "shape", since TorchScript gives none.)");
      port.source = InputPort::Source::State;
      if (pair.first) port.served = {port.served.name, pair.first->dtype, pair.first->shape};
      has_it = true;
    }
    const bool is_item = std::ranges::any_of(facts_.inputs, [&](const MethodFacts::Input& input) {
      return is_container(input) && pair.input.starts_with(input.served.name + '.');
    });
    if (has_it || !pair.first || !(is_described || is_item)) return has_it;
    add_input({*pair.first, {}, InputPort::Source::State}, is_described);
    return true;
  }

  bool add_state_output(const Description::StatePair& pair) {
    const auto state_for = [&](const std::string& name) {
      return pair.input + name.substr(pair.output.size());
    };
    bool has_it = false;
    for (OutputPort& port : binding_.outputs) {
      if (!is_start_of(pair.output, port.served.name)) continue;
      port.state = state_for(port.served.name);
      // Triton shows a state that is listed among the outputs.
      port.is_shown = port.is_shown && description_.is_tritons;
      has_it = true;
    }
    if (has_it) return true;
    const auto add = [&](const std::string& name, std::optional<size_t> place) {
      binding_.outputs.push_back({{name}, place, false, false, {}, state_for(name)});
      has_it = true;
    };
    for (const ServedTensor& output : facts_.outputs) {
      if (is_start_of(pair.output, output.name)) add(output.name, {});
    }
    // TorchScript's keys and native code's outputs show only in a call.
    if (!has_it && facts_.is_main && (description_.is_tritons || !facts_.has_types))
      add(pair.output, description_.is_tritons
                           ? index_in_name(pair.output).value_or(binding_.outputs.size())
                           : index_in_name(pair.output));
    return has_it;
  }

  std::vector<ServedTensor> shown_outputs() const {
    std::vector<ServedTensor> shown;
    for (const OutputPort& port : binding_.outputs) {
      if (port.is_shown) shown.push_back(port.served);
    }
    for (const ServedTensor& output : facts_.outputs) {
      if (binding_.shows_others &&
          std::ranges::none_of(binding_.outputs, [&](const OutputPort& port) {
            return port.served.name == output.name;
          }))
        shown.push_back(output);
    }
    return shown;
  }

  void choose_batching(ServedMethod& method) const {
    // 0 if the description does not say, for this method.
    const int64_t wanted =
        facts_.is_main || description_.max_batch == 1 ? description_.max_batch.value_or(0) : 0;
    require_servable(
        {method.binding.client_inputs(), method.outputs, std::max<int64_t>(wanted, 1)});
    const int64_t usual =
        description_.max_batch_size > 0 ? description_.max_batch_size : kUsualBatch;
    method.max_batch = std::min(wanted > 0 ? wanted : usual, facts_.most_rows);
    if (description_.has_shared_state || facts_.writes) {
      method.why_not_batched = "it changes itself";
    } else if (wanted == 1) {
      method.why_not_batched = "its description says so";
    } else if (wanted == 0 && !facts_.why_rows_may_mix.empty()) {
      method.why_not_batched = facts_.why_rows_may_mix;
    } else if (method.max_batch == 1) {
      method.why_not_batched = "an input has a fixed first size";
    }
    method.is_batched = method.why_not_batched.empty();
  }

  const MethodFacts& facts_;
  ProgramFile::Kind kind_;
  const Description& description_;
  Binding binding_;
};

// Else a state would stay at its first value, or be lost, with no error.
void require_whole_pairs(const ServedModel& model, const Description& description,
                         const std::set<std::string>& used) {
  for (const Description::StatePair& pair : description.state) {
    for (const auto& [side, name] : {std::pair("input", pair.input), {"output", pair.output}}) {
      if (!used.contains(concat(side, ' ', name)))
        fail("its description has the state's ", side, ' ', quote(name),
             ", but no method has that. torchrig inspect lists the names.");
    }
  }
  std::set<std::string> made;
  for (const ServedMethod& method : model.methods) {
    for (const OutputPort& port : method.binding.outputs) made.insert(port.state);
  }
  for (const ServedMethod& method : model.methods) {
    for (const InputPort& port : method.binding.inputs) {
      if (port.source == InputPort::Source::State && !made.contains(port.served.name))
        fail("no output becomes the state ", quote(port.served.name),
             ". Give it a pair of its own in the description.");
    }
  }
}

}  // namespace

void bind_methods(ServedModel& model, ProgramFile::Kind kind, std::vector<MethodFacts> all,
                  const Description& description) {
  using enum ProgramFile::Kind;
  if (kind == Native) {
    if (!description.inputs || !description.outputs)
      fail(
          "native code does not name its inputs and outputs. Give them in a .json file of the same "
          "name.");
    all = {{.name = "forward",
            .why_rows_may_mix = "native code has no graph to prove that rows stay apart",
            .is_main = true}};
  }
  if (kind == Exported && !description.is_tritons && (description.inputs || description.outputs))
    fail(
        "an exported program has its own signature. Take the inputs and outputs out of its .json "
        "file.");
  if (all.empty()) fail("its module has no forward().");
  std::set<std::string> used;
  for (const MethodFacts& facts : all) {
    // Its author may have meant TorchScript's other methods for itself, and they would change it
    // for all.
    if (kind == Script && description.has_shared_state && !facts.is_main) continue;
    ServedMethod& method = model.methods.emplace_back();
    method.name = facts.name;
    method.problem = facts.problem;
    method.writes = facts.writes;
    for (const ServedTensor& output : facts.outputs)
      method.last_sizes.push_back(output.shape.size() > 1 ? output.shape.back() : -1);
    if (facts.is_main) model.main_method = facts.name;
    try {
      if (method.problem.empty()) MethodBinder(facts, kind, description).bind(method, used);
    } catch (const Error& error) {
      method.problem = error.what();
    }
    if (facts.is_main && !method.problem.empty()) fail(method.problem);
  }
  require_whole_pairs(model, description, used);
}

}  // namespace torchrig::detail

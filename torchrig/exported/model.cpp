#include "torchrig/exported/model.h"

#include <set>

#include "torchrig/exported/inferences.h"
#include "torchrig/exported/lost_gradients.h"
#include "torchrig/exported/manifest.h"
#include "torchrig/exported/mode_comparison.h"
#include "torchrig/graph/effects.h"
#include "torchrig/inference/compilation.h"

namespace torchrig::detail {
namespace {

// A variant before the weights of all are known.
struct DraftVariant {
  std::string method;
  Draft draft;
  std::vector<ModeLimit> limits = {};
};

Draft read_draft(const Pt2Archive& archive, const std::string& record, Layers& layers) {
  Draft draft = archive.expecting_schema([&] { return Draft(archive, record, layers); });
  unify_batch_norms(draft.graph, draft.values.size(), layers);
  describe_layers(draft, layers);
  find_ties_without_values(draft);
  return draft;
}

bool has_switches(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.in_eval ||
           std::ranges::count(node.operands, Operand::Kind::ByMode, &Operand::kind) > 0 ||
           std::ranges::any_of(node.graphs, has_switches);
  });
}

std::vector<DraftVariant> read_plain(const std::vector<NamedProgram>& programs, Layers& layers,
                                     const ExportedOptions& options) {
  std::vector<DraftVariant> all;
  all.reserve(programs.size());
  for (const auto& [name, archive] : programs) {
    const bool is_main =
        name == "model" && std::ranges::count(programs, "forward", &NamedProgram::name) == 0;
    all.push_back({is_main ? "forward" : name, read_draft(archive, "", layers)});
  }
  // A layer starts in eval mode if a program shows it so. Where some programs have switches, only
  // those count, since the others do the same in both modes.
  std::map<bool, std::vector<bool>> by_switches;
  for (auto& [method, draft, limits] : all) {
    require_distinct_examples(draft);
    require_no_lost_writes(draft);
    limits = infer_modes(draft, layers, options.same_in_eval);
    guard_lost_gradients(draft.graph, draft.values, layers, options.use_graph_gradients);
    auto& is_training =
        by_switches.try_emplace(has_switches(draft.graph), layers.size(), true).first->second;
    for (size_t i = 0; i < layers.size(); ++i)
      is_training[i] = is_training[i] && layers[i].is_training;
  }
  for (size_t i = 0; i < layers.size(); ++i)
    layers[i].is_training = by_switches.rbegin()->second[i];
  return all;
}

// Note [Traces]
// torchrig.export() traces a method in eval mode, in training mode, and in the model's own modes if
// those are mixed. A trace serves while the layers whose flags it read have those flags. The
// training trace also serves with some layers in eval mode, if switching their dropout and
// BatchNorm off is seen to give what the eval trace has for them.
void limit_modes(DraftVariant& variant, const ExportManifest::Trace& trace, const Draft* evaluating,
                 Layers& layers) {
  std::vector<bool> switches(layers.size());
  if (evaluating != nullptr) {
    for (const auto& [name, training] : trace.modes) switches[layers.add(name)] = training;
    for (const std::string& name : trace.read_from_outside) switches[layers.add(name)] = false;
    follow_modes(variant.draft, switches, layers);
    const std::vector<bool> differs = layers_that_differ(variant.draft, *evaluating, layers);
    for (size_t i = 0; i < layers.size(); ++i) switches[i] = switches[i] && !differs[i];
  }
  for (const auto& [name, training] : trace.modes) {
    if (const uint32_t layer = layers.add(name); !switches[layer])
      variant.limits.push_back({layer, !training, true});
  }
  for (ModeLimit& limit : variant.limits) {
    limit.message =
        concat("The exported program has no ", quote(variant.method), " with ",
               layers.describe(limit.layer), " in ", limit.training ? "training" : "eval",
               " mode and the other modules as they now are. Put the model in these modes before "
               "torchrig.export(), which then records them too.");
  }
}

std::vector<DraftVariant> read_ours(const Pt2Archive& archive, const ExportManifest& manifest,
                                    const std::string& chosen, Layers& layers) {
  std::vector<const ExportManifest::Trace*> traces;
  std::set<std::string> methods;
  std::vector<DraftVariant> all;
  for (const auto& trace : manifest.traces) {
    methods.insert(trace.method);
    if (!chosen.empty() && trace.method != chosen) continue;
    traces.push_back(&trace);
    all.push_back({trace.method, read_draft(archive, trace.record, layers)});
    for (const auto& entry : trace.modes) layers.add(entry.first);
    for (const std::string& name : trace.read_from_outside) layers.add(name);
  }
  if (all.empty())
    fail_on(archive.path(), "its programs are ",
            escape(comma_list({methods.begin(), methods.end()}, 20)),
            ". Choose one with ExportedOptions::program.");
  for (const std::string& name : manifest.in_eval) layers[layers.add(name)].is_training = false;
  const auto has_only = [&](size_t i, bool training) {
    return std::ranges::all_of(traces[i]->modes,
                               [&](const auto& entry) { return entry.second == training; });
  };
  // The eval trace comes first, so that it is preferred.
  for (size_t i = 0, first = 0; i < all.size(); ++i) {
    if (all[i].method != all[first].method) first = i;
    const bool switches = i != first && has_only(first, false) && has_only(i, true);
    limit_modes(all[i], *traces[i], switches ? &all[first].draft : nullptr, layers);
  }
  return all;
}

// Null if none refuses these modes.
const ModeLimit* first_refusing(const std::vector<ModeLimit>& limits,
                                const std::vector<bool>& is_training) {
  const auto found = std::ranges::find_if(limits, [&](const ModeLimit& limit) {
    return limit.is_refused && is_training[limit.layer] == limit.training;
  });
  return found != limits.end() ? &*found : nullptr;
}

// The names of the constants that any program writes to, or that share memory with one.
std::set<std::string> written_constants(const std::vector<DraftVariant>& all) {
  std::set<std::string> names;
  for (const auto& [method, draft, limits] : all) {
    const std::vector<bool> written = written_inputs(draft.graph, draft.values);
    std::set<std::string> records;
    for (size_t i = 0; i < draft.payloads.size(); ++i) {
      if (written[i]) records.insert(draft.payloads[i].record);
    }
    for (size_t i = 0; i < draft.payloads.size(); ++i) {
      if (draft.roles[i] == Draft::Role::Constant && records.contains(draft.payloads[i].record))
        names.insert(draft.payloads[i].stored.name);
    }
  }
  return names;
}

}  // namespace

ExportedModel::ExportedModel(const std::vector<NamedProgram>& programs, bool is_folder,
                             const ExportedOptions& options) {
  std::vector<std::string> passes(kPassNames.begin(), kPassNames.end());
  passes.insert(passes.end(), kInferencePassNames.begin(), kInferencePassNames.end());
  for (const std::string& pass : options.disabled_passes) {
    if (std::ranges::count(passes, pass) == 0)
      fail("There is no pass ", quote(pass), ". Choose from ", comma_list(passes), '.');
  }
  const Pt2Archive& first = programs[0].archive;
  const auto tree = std::make_shared<Layers>(first.path());
  layers = tree;
  const auto manifest = first.expecting_schema([&] { return ExportManifest::read(first); });
  if (manifest && programs.size() > 1)
    fail_on(first.path(), "a file from torchrig.export() is a whole model. Load it alone.");
  std::vector<DraftVariant> all =
      manifest ? read_ours(first, *manifest, is_folder ? "" : options.program, *tree)
               : read_plain(programs, *tree, options);
  const std::set<std::string> state = written_constants(all);
  PayloadUnion merged;
  for (auto& [method, draft, limits] : all) {
    std::vector<size_t> held;
    std::vector<Pt2Archive::Payload> payloads;
    for (size_t i = 0; i < draft.payloads.size(); ++i) {
      if (draft.roles[i] == Draft::Role::Constant && !state.contains(draft.payloads[i].stored.name))
        continue;
      held.push_back(i);
      payloads.push_back(draft.payloads[i]);
    }
    const std::vector<size_t> added = merged.add(payloads, draft.archive);
    std::vector<std::optional<size_t>> places(draft.payloads.size());
    for (size_t i = 0; i < held.size(); ++i) {
      places[held[i]] = added[i];
      if (added[i] < weights.size()) {
        weights[added[i]].is_merged = !manifest;
      } else {
        weights.push_back({merged.all()[added[i]], draft.roles[held[i]], draft.owners[held[i]]});
      }
    }
    if (methods.empty() || methods.back().name != method) methods.push_back({method, {}});
    methods.back().variants.push_back(
        {Program(std::move(draft), places, layers, options.disabled_passes), std::move(limits)});
  }
  const auto forward = std::ranges::find(methods, "forward", &Method::name);
  if (forward != methods.end()) main = forward - methods.begin();
  if (!main && (manifest || methods.size() == 1)) main = 0;
}

const ExportedModel::Variant* ExportedModel::Method::find(
    const std::vector<bool>& is_training) const {
  const auto found = std::ranges::find_if(variants, [&](const Variant& variant) {
    return first_refusing(variant.limits, is_training) == nullptr;
  });
  return found != variants.end() ? &*found : nullptr;
}

const ExportedModel::Variant& ExportedModel::Method::variant_for(
    const std::vector<bool>& is_training) const {
  if (const Variant* variant = find(is_training)) return *variant;
  // The training trace has the fewest limits.
  const Variant& nearest = variants[std::min<size_t>(1, variants.size() - 1)];
  fail(first_refusing(nearest.limits, is_training)->message);
}

}  // namespace torchrig::detail

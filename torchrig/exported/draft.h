#pragma once

#include "torchrig/exported/call_form.h"
#include "torchrig/exported/signature.h"
#include "torchrig/graph/layers.h"

namespace torchrig::detail {

/// How a program is called.
struct ProgramInterface {
  CallForm form;
  Signature signature;
};

/// A graph of an archive with its signature resolved, before its modes are found and passes run.
struct Draft {
  enum class Role : uint8_t { Parameter, Buffer, Constant };

  /// `record` is empty for the archive's own graph. Adds the modules that it names to `layers`.
  Draft(const Pt2Archive& source, const std::string& record, Layers& layers);

  Pt2Archive archive;
  /// It takes the payloads and then the user's inputs, and gives only the user's outputs.
  Graph graph;
  Values values;
  /// With all of the state dict, whether it is used or not.
  std::vector<Pt2Archive::Payload> payloads;
  /// For each payload.
  std::vector<Role> roles;
  std::vector<uint32_t> owners;
  std::shared_ptr<const ProgramInterface> interface;
};

/// The last part of a dotted name.
std::string key_of(const Pt2Archive::Payload& payload);

}  // namespace torchrig::detail

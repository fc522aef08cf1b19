#pragma once

#include "torchrig/io/pt2_archive.h"

// The programs of one model, in a file from package_pt2 or in a folder of .pt2 files. Each has its
// own copy of the weights.
namespace torchrig::detail {

/// The record that makes a file one from torchrig.export(), whose methods are all in one program.
constexpr const char* kExportManifest = "extra/torchrig/manifest.json";

/// In a quantized file, the digest that each quantized weight had before. See Note [Digests].
constexpr const char* kOriginalsRecord = "extra/torchrig/originals.json";

struct NamedProgram {
  /// Its name in the file, or its file's stem in a folder.
  std::string name;
  Pt2Archive archive;
};

/// All of them, or only `chosen`. One that was exported from a submodule of another's model gets
/// that submodule's prefix.
std::vector<NamedProgram> open_programs(const std::filesystem::path& path,
                                        const std::string& chosen = "");
std::vector<NamedProgram> open_programs(const ZipArchive& zip, const std::string& chosen = "");

/// The payloads of several programs, each name once.
class PayloadUnion {
 public:
  /// Gives the place of each in all(). Throws if a name is there already, with other values.
  std::vector<size_t> add(const std::vector<Pt2Archive::Payload>& payloads,
                          const Pt2Archive& archive);

  const std::vector<Pt2Archive::Payload>& all() const { return all_; }

 private:
  std::vector<Pt2Archive::Payload> all_;
  std::unordered_map<std::string, size_t> by_name_;
};

/// What is not in the state dict is incidental, and named "CONSTANTS.NAME", or with several
/// programs "CONSTANTS.PROGRAM.NAME".
Contents contents_of(const std::vector<NamedProgram>& programs);

}  // namespace torchrig::detail

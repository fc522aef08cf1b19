#pragma once

#include <atomic>

#include "torchrig/pool/pooled_variant.h"
#include "torchrig/server/backends/backend.h"
#include "torchrig/server/models/description.h"
#include "torchrig/server/models/model_host.h"
#include "torchrig/text/tokenizer.h"

namespace torchrig::detail {

/// One version of a model in the folder: a program, or a variant of one.
class FolderModel : public ServedModel {
 public:
  /// Brings in its weights, as far as they fit, and has each worker load it.
  void warm(bool pins);
  /// Ends that, though its weights stay until their room is needed.
  virtual void cool() = 0;
  /// Frees its weights, unless it is pinned.
  void evict();

  bool is_warm() const { return is_warm_; }
  virtual bool is_pinned() const = 0;
  /// Whether a call has needed its file, and found another.
  virtual bool is_outdated() const { return is_outdated_; }
  /// Null for a program.
  virtual const PooledVariant* variant() const { return nullptr; }
  ResidencyStatistics residency() const override;

 protected:
  FolderModel(ModelHost& host, std::string name) : host_(host), name_(std::move(name)) {}

  /// Gives it its methods, and says how it keeps sequences. Throws Error.
  void bind(ProgramFile::Kind kind, const std::vector<MethodFacts>& facts,
            const Description& description);
  /// After that, with the keys for text of the description at `path`. Throws Error.
  void take_text(const Tokenizer& tokenizer, const Json& keys,
                 const std::vector<MethodFacts>& facts, const std::filesystem::path& path);
  /// Its own weights. Null for native code.
  virtual std::shared_ptr<PoolEntry> entry() const = 0;
  virtual void make_warm(bool pins) = 0;
  /// Waits for them. They stay pinned with `pins`, or if the model is.
  void bring_in_weights(bool pins) const;

  ModelHost& host_;
  const std::string name_;
  std::atomic<bool> is_warm_ = false;
  std::atomic<bool> is_outdated_ = false;
};

}  // namespace torchrig::detail

#pragma once

#include "torchrig/comm/team.h"

// Note [Negotiation]
// Ranks may take different branches, and so need different blocks. So no transfer starts until all
// have negotiated: each sends its request, and all then serve what any has asked for. A rank that
// has ended its call or its backward pass keeps negotiating until the others have too. When a rank
// negotiates depends only on the operators that it runs, never on what it has cached or learned. So
// ranks that run the same ones reach BatchNorm's collectives together.
namespace torchrig::detail {

/// How a block's float32 matrices travel. Its other weights travel as they are stored.
enum class Form : uint8_t { kStored, kBFloat16, kHalf };
constexpr size_t kForms = 3;

/// A block in one form.
struct GatherBucketId {
  int64_t model = 0;
  int64_t block = 0;
  int64_t form = 0;
  auto operator<=>(const GatherBucketId&) const = default;
};

struct WeightId {
  int64_t model = 0;
  int64_t index = 0;
  auto operator<=>(const WeightId&) const = default;
};

enum class Phase : uint8_t { kForward, kEvaluation, kBackward, kStep, kIdle };

struct TransferRequest {
  Phase phase;
  bool is_done = false;
  std::vector<GatherBucketId> fetch = {};
  std::vector<WeightId> reduce = {};
  /// In a step, it tells one optimizer and one of its calls from another.
  uint64_t subject = 0;
};

/// See Note [Negotiation].
class Negotiation : Immovable {
 public:
  /// Collective.
  explicit Negotiation(Team& team);

  /// Returns all that any rank wants, and whether all are done. Its phase is idle only if all are.
  /// Throws on all ranks if they are in different phases.
  TransferRequest run(const TransferRequest& own);

 private:
  bool all_have(const std::string& text);

  Team& team_;
  /// Keeps negotiations apart from the team's other messages, so that a rank in another call is
  /// reported, and does not break Gloo. Null in shared memory.
  std::unique_ptr<Transport> channel_;
};

}  // namespace torchrig::detail

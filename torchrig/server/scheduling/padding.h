#pragma once

#include <numeric>

#include <ATen/ops/constant_pad_nd.h>

#include "torchrig/server/scheduling/request.h"
#include "torchrig/server/scheduling/text_model.h"

namespace torchrig::detail {

/// The texts of a batch, as far as their model lets them be padded to one length.
class Padding {
 public:
  /// Null unless it may be padded.
  static const TextPart* part_of(const Request& request) {
    return request.part && request.part->model->pad_id ? &*request.part : nullptr;
  }

  /// Whether two requests can be in one call, with these inputs.
  static bool lets_join(const Request& a, const TensorsByName& of_a, const Request& b,
                        const TensorsByName& of_b) {
    const TextPart* const first = part_of(a);
    const TextPart* const second = part_of(b);
    if (first == nullptr || second == nullptr) return first == second && can_join(of_a, of_b);
    return first->model->pad_id == second->model->pad_id &&
           first->model->inputs == second->model->inputs;
  }

  void add(const Request& request) {
    const TextPart* const part = part_of(request);
    if (part == nullptr) return;
    model_ = part->model.get();
    rows_ += std::ssize(part->lengths);
    tokens_ += std::reduce(part->lengths.begin(), part->lengths.end());
    longest_ = std::max(longest_, std::ranges::max(part->lengths));
  }

  /// Whether the padding would stay within the model's bound.
  bool has_room_for(const Request& request) const {
    Padding all = *this;
    all.add(request);
    return all.model_ == nullptr || static_cast<double>(all.rows_ * all.longest_) <=
                                        all.model_->most_padding * static_cast<double>(all.tokens_);
  }

  at::Tensor applied(const at::Tensor& input, const std::string& name) const {
    if (model_ == nullptr || input.size(1) == longest_) return input;
    return at::constant_pad_nd(input, {0, longest_ - input.size(1)},
                               name == "input_ids" ? model_->pad_id.value_or(0) : 0);
  }

 private:
  const TextModel* model_ = nullptr;
  int64_t rows_ = 0;
  int64_t tokens_ = 0;
  int64_t longest_ = 0;
};

}  // namespace torchrig::detail

// A property: whatever is shared, written, evicted and replaced, each model answers as it would
// alone.

#include "tests/pool/siblings.h"

namespace {

class SiblingsAtRandom {
 public:
  explicit SiblingsAtRandom(uint64_t seed)
      : random_(seed),
        pool_({.device = here::device(), .capacity_bytes = kCapacities[seed % kCapacities.size()]},
              {.poison = true}) {
    for (int i = 0; i < 5; ++i) models_.push_back(new_model());
  }

  void step() {
    Model& model = models_[below(models_.size())];
    switch (below(12)) {
      case 0:
        return model.handle.evict();
      case 1:
        return write_to(model);
      case 2:
        return replace(model);
      case 3:
        model = new_model();
        return;
      case 4:
        return toggle_pin(model);
      case 5:
        model.handle.prefetch();
        return;
      case 6:
      case 7:
        return call_variant(model);
      default:
        EXPECT_TRUE(same(model.handle(sibling_tokens()), answer_of(model.alone)));
    }
  }

  int64_t bytes_left_without_models() {
    models_.clear();
    return pool_.stats().bytes_in_use;
  }

 private:
  // From room for all, down to room for a pinned model and a part of another.
  static constexpr auto kCapacities = std::to_array<int64_t>({1 << 20, 30720, 20480, 17408});

  struct Model {
    Sibling alone;
    SiblingHandle handle;
    SiblingAdapter adapter;
    SiblingHandle variant;
    bool is_pinned = false;
  };

  uint64_t below(uint64_t end) { return random_() % end; }

  std::filesystem::path new_path(const char* ending) {
    return folder_ / (std::to_string(files_++) + ending);
  }

  Model new_model() {
    const uint64_t backbone = below(2);
    const uint64_t head = below(3);
    const char* const ending = std::array{".safetensors", ".pack", ".pt", ""}[below(4)];
    const auto handle =
        add_sibling(pool_, Sibling(backbone, head), *ending != 0 ? new_path(ending) : "");
    const SiblingAdapter adapter(below(2));
    return {Sibling(backbone, head), handle, adapter,
            pool_.add_variant(handle, adapter.save(new_path("")), {.follow_base = true})};
  }

  void write_to(Model& model) {
    const auto write = [which = below(4)](SiblingImpl& module) {
      module.parameters()[which].detach().mul_(0.75);
    };
    write(*model.alone);
    model.handle.run(write);
  }

  void replace(Model& model) {
    if (below(3) == 0) {
      model.adapter = SiblingAdapter(below(4));
      return below(2) == 0 ? model.variant.replace(model.adapter.tensors)
                           : model.variant.replace(model.adapter.save(new_path("")));
    }
    const uint64_t backbone = below(2);
    model.alone = Sibling(backbone, below(3));
    if (below(2) == 0) return model.handle.replace(rig::state_dict(model.alone));
    const std::filesystem::path path = new_path(".safetensors");
    rig::save(model.alone, path);
    model.handle.replace(path);
  }

  void toggle_pin(Model& model) {
    const bool pins = std::ranges::none_of(models_, &Model::is_pinned);
    pins ? model.handle.pin() : model.handle.unpin();
    model.is_pinned = pins;
  }

  void call_variant(Model& model) {
    Sibling copy(0);
    rig::load_state_dict(copy, rig::state_dict(model.alone));
    const Tensor answers =
        rig::call_mixed(std::vector{model.variant, model.handle}, sibling_tokens());
    EXPECT_TRUE(close(answers[0], answer_of(model.adapter.merged_into(copy))[0], 1e-4));
    EXPECT_TRUE(close(answers[1], answer_of(model.alone)[1], 1e-4));
  }

  TempFolder folder_;
  std::mt19937_64 random_;
  rig::ModelPool pool_;
  std::vector<Model> models_;
  int files_ = 0;
};

TEST(Pool, EachSiblingAnswersAsItWouldAlone) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    SiblingsAtRandom siblings(seed);
    for (int step = 0; step < 150 && !HasFailure(); ++step) {
      SCOPED_TRACE(c10::str("seed ", seed, ", step ", step));
      siblings.step();
    }
    EXPECT_EQ(siblings.bytes_left_without_models(), 0);
  }
}

TEST(Pool, NoAnswerMixesVersionsWhileOtherThreadsReplaceThem) {
  const TempFolder folder;
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 16384}, {.poison = true});
  const auto base = add_sibling(pool, Sibling(0), folder / "base.safetensors");
  const auto sibling = add_sibling(pool, Sibling(0, 1), folder / "sibling.safetensors");
  const auto stranger = add_sibling(pool, Sibling(5), folder / "stranger.pack");
  const std::array adapters{SiblingAdapter(0), SiblingAdapter(1)};
  const std::array bases{Sibling(0), Sibling(1)};
  const auto variant =
      pool.add_variant(base, adapters[0].save(folder / "a"), {.follow_base = true});
  std::vector<Tensor> versions;
  for (const SiblingAdapter& adapter : adapters) {
    for (const uint64_t seed : {0, 1})
      versions.push_back(answer_of(adapter.merged_into(Sibling(seed))));
  }
  const std::array others{answer_of(Sibling(0, 1)), answer_of(Sibling(5))};

  std::deque<std::jthread> threads;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, random = std::mt19937_64(seed)]() mutable {
      for (int i = 0; i < 150; ++i) {
        const uint64_t choice = random() % 12;
        if (choice == 0) base.replace(rig::state_dict(bases[random() % 2]));
        if (choice == 1) variant.replace(adapters[random() % 2].tensors);
        if (choice == 2) variant.evict();
        if (choice == 3 || choice == 4) {
          EXPECT_TRUE(
              same((choice == 3 ? sibling : stranger)(sibling_tokens()), others[choice - 3]));
        }
        if (choice < 5) continue;
        const Tensor answer = variant(sibling_tokens());
        EXPECT_TRUE(std::ranges::any_of(versions, [&](const Tensor& each) {
          return static_cast<bool>(close(answer, each, 1e-4));
        }));
      }
    });
  }
}

}  // namespace

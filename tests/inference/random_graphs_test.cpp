// Compiled graphs against the interpreter, with odd sizes and values that are used twice.

#include <random>

#include "tests/cpu/tuned.h"
#include "tests/inference/written_graph.h"

namespace {

class RandomLayers : public WrittenGraph {
 public:
  // Images for even seeds, and sequences for odd ones. Both have rows that stay apart.
  explicit RandomLayers(uint64_t seed) : chance_(seed) {
    torch::manual_seed(seed);
    const bool has_images = seed % 2 == 0;
    const int64_t rows = one_of({1, 2, 3});
    made_.push_back(input(has_images
                              ? torch::randn({rows, width(), up_to(19), up_to(19)})
                              : torch::randn({rows, one_of({1, 2, 5, 16, 23, 70}), width()})));
    for (int64_t steps = 2 + up_to(7); steps > 0; --steps) {
      const Name x = up_to(4) == 1 ? made_[up_to(std::ssize(made_)) - 1] : made_.back();
      const int64_t kind = up_to(5);
      made_.push_back(kind == 1    ? activated(x)
                      : kind == 2  ? combined(x)
                      : has_images ? on_images(x)
                                   : on_sequences(x));
      if (steps == 1 || up_to(6) == 1) give(made_.back());
    }
  }

 private:
  int64_t up_to(int64_t most) { return 1 + static_cast<int64_t>(chance_() % most); }
  template <typename Item>
  Item one_of(std::initializer_list<Item> items) {
    return items.begin()[chance_() % items.size()];
  }
  int64_t width() { return one_of({1, 3, 8, 17, 32, 45, 72, 100}); }
  std::string pair(int64_t least, int64_t most) {
    const int64_t first = least - 1 + up_to(most - least + 1);
    return rig::detail::concat('[', first, ", ", up_to(3) == 1 ? least : first, ']');
  }
  Name maybe_bias(int64_t size) { return up_to(2) == 1 ? weight({size}) : "None"; }

  Name activated(const Name& x) {
    const auto [name, rest] =
        one_of<std::pair<const char*, const char*>>({{"relu", ""},
                                                     {"relu_", ""},
                                                     {"gelu", ""},
                                                     {"gelu", R"(, "tanh")"},
                                                     {"silu", ""},
                                                     {"tanh", ""},
                                                     {"sigmoid", ""},
                                                     {"hardswish_", ""},
                                                     {"hardsigmoid", ""},
                                                     {"elu", ", 0.5"},
                                                     {"leaky_relu", ", 0.1"},
                                                     {"hardtanh", ", -1, 2"},
                                                     {"neg", ""},
                                                     {"abs", ""},
                                                     {"mul.Scalar", ", 0.7"},
                                                     {"div.Scalar", ", 3"},
                                                     {"rsub.Scalar", ", 1"},
                                                     {"sub.Scalar", ", 0.25"}});
    return add("aten::", name, '(', x, rest, ')');
  }

  Name combined(const Name& x) {
    std::vector<int64_t> sizes = (*this)[x].sizes().vec();
    for (const Name& other : made_) {
      if ((*this)[other].sizes() == sizes && up_to(2) == 1)
        return add(one_of({"aten::add.Tensor(", "aten::add_.Tensor(", "aten::sub.Tensor("}), x,
                   ", ", other, ')');
    }
    for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = d == 0 || up_to(2) == 1 ? 1 : sizes[d];
    return add(one_of({"aten::add.Tensor(", "aten::mul.Tensor(", "aten::div.Tensor("}), x, ", ",
               input(torch::rand(sizes) + 0.75, true), ')');
  }

  Name on_images(const Name& x) {
    const int64_t channels = (*this)[x].size(1);
    const int64_t kind = up_to(9);
    if (kind == 1) return add("aten::max_pool2d(", x, ", [3, 3], ", pair(1, 2), ", [1, 1])");
    if (kind == 2) {
      const Name mean = add("aten::mean.dim(", x, ", [2, 3], True)");
      return add("aten::mul.Tensor(", x, ", ", add("aten::sigmoid(", mean, ')'), ')');
    }
    if (kind <= 4) {
      const auto positive = [&] { return input(torch::rand(channels) + 0.5, true); };
      return add("aten::batch_norm(", x, ", ", positive(), ", ", maybe_bias(channels), ", ",
                 weight({channels}), ", ", positive(), ", False, 0.1, 0.001, True)");
    }
    const bool is_depthwise = kind <= 6;
    const int64_t outputs = is_depthwise ? channels : width();
    const int64_t taps = one_of({1, 2, 3, 3, 3, 5, 7});
    const int64_t dilation = up_to(5) == 1 ? 2 : 1;
    const int64_t padding = taps * dilation / 2;
    return add("aten::conv2d(", x, ", ", weight({outputs, is_depthwise ? 1 : channels, taps, taps}),
               ", ", maybe_bias(outputs), ", ", pair(1, 2), ", ", pair(padding, padding + 1), ", ",
               pair(dilation, dilation), ", ", is_depthwise ? channels : 1, ')');
  }

  Name linear(const Name& x, int64_t outputs) {
    return add("aten::linear(", x, ", ", weight({outputs, (*this)[x].size(-1)}), ", ",
               maybe_bias(outputs), ')');
  }

  Name on_sequences(const Name& x) {
    const int64_t size = (*this)[x].size(-1);
    const int64_t kind = up_to(7);
    // With fewer elements, a norm magnifies the rounding.
    if (kind == 1 && size > 3)
      return add("aten::layer_norm(", x, ", [", size, "], ", maybe_bias(size), ", ",
                 maybe_bias(size), ", 0.01)");
    if (kind == 2)
      return add("aten::matmul(", x, ", ",
                 input(torch::randn({size, width()}) / std::sqrt(size), true), ')');
    return kind <= 4 ? attention(x) : linear(x, width());
  }

  Name attention(const Name& x) {
    const int64_t length = (*this)[x].size(1);
    const int64_t groups = up_to(2);
    const int64_t depth = one_of({5, 16, 40});
    const auto heads = [&](int64_t count, int64_t size) {
      const Name all =
          add("aten::unflatten.int(", linear(x, count * size), ", 2, [", count, ", ", size, "])");
      return add("aten::transpose.int(", all, ", 1, 2)");
    };
    const int64_t kind = up_to(4);
    const Name mask = kind == 1   ? input(torch::rand({length, length}) < 0.6, true)
                      : kind == 2 ? weight({1, 1, 1, length})
                                  : "None";
    const Name y = add("aten::scaled_dot_product_attention(", heads(2 * groups, depth), ", ",
                       heads(2, depth), ", ", heads(2, one_of({depth, int64_t{9}})), ", ", mask,
                       ", 0.0, ", kind == 3 ? "True" : "False", ", None, True)");
    return add("aten::flatten.using_ints(", add("aten::transpose.int(", y, ", 1, 2)"), ", 2)");
  }

  std::mt19937_64 chance_;
  std::vector<Name> made_;
};

TEST(Compiled, RandomGraphsGiveTheInterpretersValues) {
  std::string called;
  for (uint64_t seed = 0; seed < 240; ++seed) {
    const Threads threads(1 + static_cast<int>(seed % 3));
    RandomLayers graph(seed);
    ASSERT_TRUE(graph.compiles_to_the_same()) << "seed " << seed;
    called += graph.called() + ' ';
  }
  for (const char* name : {"linear", "convolution", "batch_norm", "norm", "attention", "max_pool",
                           "mean_pool", "chain"})
    EXPECT_THAT(called, HasSubstr(std::string("fused_") + name));
  EXPECT_THAT(called, AllOf(HasSubstr("joined_linear"), testing::Not(HasSubstr(" linear "))));
}

TEST(Compiled, ANaNStaysInItsRow) {
  for (uint64_t seed = 1000; seed < 1080; ++seed) {
    RandomLayers graph(seed);
    const std::vector<Tensor> clean = graph.compiled();
    graph.inputs()[0].view(-1)[0] = NAN;
    const std::vector<Tensor> expected = graph.interpreted();
    const std::vector<Tensor> found = graph.compiled();
    for (size_t i = 0; i < found.size(); ++i) {
      ASSERT_FALSE((expected[i].isnan() & found[i].isfinite()).any().item<bool>()) << graph.text();
      ASSERT_TRUE(same(found[i].slice(0, 1), clean[i].slice(0, 1))) << graph.text();
    }
  }
}

}  // namespace

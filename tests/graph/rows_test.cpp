// The proof that rows stay apart, against what random graphs really do.

#include "torchrig/graph/rows.h"

#include <random>

#include "tests/support/support.h"
#include "torchrig/exported/interpreter.h"
#include "torchrig/graph/graph_text.h"
#include "torchrig/graph/passes.h"

namespace {

using rig::detail::concat;

std::string why_rows_mix(const std::string& text) {
  const rig::detail::ParsedGraph parsed = rig::detail::parse_graph(text);
  return why_rows_may_mix(parsed.graph, parsed.values, std::span(parsed.graph.inputs).first(2),
                          parsed.layers);
}

TEST(Rows, OfInputsWithSymbolsOfTheirOwnAreOneBatch) {
  EXPECT_EQ(why_rows_mix(R"(graph(%x: float32[a, 4], %h: float32[b, 4], %w: float32[12, 4]) {
    %y: float32[max(a, b), 4] = aten::gru_cell(%x, %h, %w, %w)
    return %y
  })"),
            "");
}

TEST(Rows, ThatMayMixGiveTheReason) {
  const auto with = [](const std::string& line) {
    return why_rows_mix("graph(%x: float32[a, 4], %h: float32[a, 4]) {\n" + line +
                        "\nreturn %y\n}");
  };
  EXPECT_THAT(with("%y: float32[a, 4] = aten::softmax.int(%x, 0) in \"head\""),
              HasSubstr("aten::softmax.int in \"head\" (Module) may read other rows"));
  EXPECT_THAT(with("%y: float32[a, 4] = aten::logcumsumexp(%x, 1)"), HasSubstr("is not known"));
  EXPECT_THAT(with("%y: float32[4, a] = aten::t(%x)"),
              HasSubstr("output 0 does not have the rows"));
  EXPECT_THAT(why_rows_mix("graph(%x: float32[a], %h: float32[3]) {\nreturn %x\n}"),
              HasSubstr("\"h\" has no free first size"));
}

// T is any tensor so far, I one of indices, D a dimension and B a flag.
constexpr auto kRandomCalls =
    std::to_array<std::string_view>({"add.Tensor(T, T)",
                                     "mul.Tensor(T, T)",
                                     "sin(T)",
                                     "max.other(T, T)",
                                     "mul.Tensor(T, %n)",
                                     "matmul(T, T)",
                                     "linear(T, T)",
                                     "addmm(T, T, T)",
                                     "t(T)",
                                     "transpose.int(T, D, D)",
                                     "mT(T)",
                                     "permute(T, [D, D, D])",
                                     "reshape(T, [-1])",
                                     "reshape(T, [%n, -1])",
                                     "reshape(T, [-1, %n])",
                                     "reshape(T, [-1, 2])",
                                     "reshape(T, [2, %n, -1])",
                                     "reshape(T, [%n, 2, -1])",
                                     "unsqueeze(T, D)",
                                     "flatten.using_ints(T, D, D)",
                                     "squeeze.dim(T, D)",
                                     "expand(T, [%n, -1, -1])",
                                     "expand_as(T, T)",
                                     "repeat(T, [2, 1])",
                                     "repeat(T, [1, 2])",
                                     "repeat(T, [%n, 1])",
                                     "sum.dim_IntList(T, [D], B)",
                                     "amax(T, [D], B)",
                                     "mean(T)",
                                     "softmax.int(T, D)",
                                     "cumsum(T, D)",
                                     "flip(T, [D])",
                                     "roll(T, [1], [D])",
                                     "roll(T, [1])",
                                     "cat([T, T], D)",
                                     "stack([T, T], D)",
                                     "select.int(T, D, 0)",
                                     "slice.Tensor(T, D, 0, %n)",
                                     "slice.Tensor(T, D, 1)",
                                     "slice.Tensor(T, D, 0, 2)",
                                     "slice_scatter(T, T, D)",
                                     "select_scatter(T, T, D, 0)",
                                     "tril(T)",
                                     "constant_pad_nd(T, [1, -1])",
                                     "constant_pad_nd(T, [0, 0, 1, -1])",
                                     "layer_norm(T, [4])",
                                     "avg_pool1d(T, [3], [1], [1])",
                                     "conv1d(T, T)",
                                     "einsum(\"ij,ik->ijk\", [T, T])",
                                     "einsum(\"ij,kj->ij\", [T, T])",
                                     "scaled_dot_product_attention(T, T, T)",
                                     "rnn_tanh_cell(T, T, T, T)",
                                     "zeros_like(T)",
                                     "new_ones(T, [%n, 4])",
                                     "argmax(T, D, B)",
                                     "argsort(T, D)",
                                     "arange(%n)",
                                     "unsqueeze(I, D)",
                                     "embedding(T, I)",
                                     "gather(T, D, I)",
                                     "index_select(T, D, I)",
                                     "index.Tensor(T, [I])",
                                     "index.Tensor(T, [None, I])",
                                     "index.Tensor(T, [I, I])",
                                     "scatter_add(T, D, I, T)",
                                     "scatter.value(T, D, I, 2)",
                                     "add.Tensor(T, I)",
                                     "add_.Tensor(T, T)",
                                     "copy_(T, T)"});

// Grows a graph by random calls that work, and reads each result's sizes off three batches.
class RandomGraph {
 public:
  explicit RandomGraph(uint64_t seed) : random_(seed) {
    for (int tries = 0, calls = 1 + (random_() % 6); tries < 60 && calls > 0; ++tries)
      calls -= add_call() ? 1 : 0;
  }

  // With the last value that has the batch in front as its output.
  std::string text() const { return text_with("", output_); }

  static std::vector<c10::IValue> run(const std::string& text, const Tensor& x, const Tensor& y) {
    rig::detail::ParsedGraph parsed = rig::detail::parse_graph(text);
    mark_last_uses(parsed.graph);
    const auto setting = std::make_shared<rig::detail::CallSetting>(
        rig::detail::CallSetting{std::make_shared<rig::detail::Graph>(parsed.graph),
                                 std::make_shared<rig::detail::Layers>(),
                                 parsed.values.size(),
                                 torch::kCPU,
                                 {false}});
    return interpret(setting, {x.clone(), y.clone(), torch::arange(16.0).sin().view({4, 4})});
  }

 private:
  std::string text_with(const std::string& line, const std::string& output) const {
    return concat(
        "graph(%x: float32[s, 4], %y: float32[r, 2, 4], %w: float32[4, 4] persistent) {\n",
        "%n: int(s) = aten::sym_size.int(%x, 0)\n", lines_, line, "return ", output, "\n}");
  }

  std::string random_call() {
    const std::string_view pattern = kRandomCalls[random_() % kRandomCalls.size()];
    std::string call = "aten::";
    for (size_t i = 0; i < pattern.size(); ++i) {
      const bool is_argument = i > pattern.find('(');
      const auto& names = pattern[i] == 'I' ? indices_ : tensors_;
      if (is_argument && (pattern[i] == 'T' || pattern[i] == 'I')) {
        // Mostly the latest, so that chains form.
        call += names.empty()        ? "%x"
                : random_() % 2 == 0 ? names.back()
                                     : names[random_() % names.size()];
      } else if (is_argument && pattern[i] == 'D') {
        call += std::to_string(static_cast<int>(random_() % 4) - 1);
      } else if (is_argument && pattern[i] == 'B') {
        call += random_() % 2 == 0 ? "True" : "False";
      } else {
        call += pattern[i];
      }
    }
    return call;
  }

  // From the values at 5, 7 and 11 rows.
  static std::string size_text(int64_t at5, int64_t at7, int64_t at11) {
    const int64_t slope = (at7 - at5) / 2;
    const bool is_linear = at7 == at5 + (2 * slope) && at11 == at5 + (6 * slope);
    return is_linear ? concat(slope, " * s + ", at5 - (5 * slope)) : "?";
  }

  bool add_call() {
    const std::string name = concat("%v", tensors_.size() + indices_.size());
    const std::string call = random_call();
    std::vector<Tensor> made;
    try {
      for (const int64_t rows : {5, 7, 11}) {
        made.push_back(run(text_with(concat(name, ": tensor = ", call, '\n'), name),
                           torch::randn({rows, 4}), torch::randn({rows, 2, 4}))[0]
                           .toTensor());
      }
    } catch (const std::exception&) {
      return false;
    }
    if (made[0].dim() != made[2].dim() || made[2].numel() == 0 || made[2].numel() > 2000)
      return false;
    std::vector<std::string> sizes;
    std::vector<std::string> strides;
    for (int64_t d = 0; d < made[0].dim(); ++d) {
      sizes.push_back(size_text(made[0].size(d), made[1].size(d), made[2].size(d)));
      strides.push_back(size_text(made[0].stride(d), made[1].stride(d), made[2].stride(d)));
    }
    const bool is_real = made[0].is_floating_point();
    lines_ += concat(name, is_real ? ": float32[" : ": int64[", rig::detail::comma_list(sizes),
                     "]{", rig::detail::comma_list(strides), "} = ", call, '\n');
    (is_real ? tensors_ : indices_).push_back(name);
    if (!sizes.empty() && sizes[0] == "1 * s + 0") output_ = name;
    return true;
  }

  std::mt19937_64 random_;
  std::string lines_;
  std::string output_ = "%x";
  std::vector<std::string> tensors_{"%w", "%y", "%x"};
  std::vector<std::string> indices_;
};

TEST(Rows, ThatAreProvedApartIgnorePoisonInTheOthersAndTheirNumber) {
  const char* asked = std::getenv("TORCHRIG_RANDOM_GRAPHS");  // NOLINT(concurrency-mt-unsafe)
  const int graphs = asked != nullptr ? std::stoi(asked) : 400;
  int proved = 0;
  for (int seed = 0; seed < graphs; ++seed) {
    torch::manual_seed(seed);
    const std::string text = RandomGraph(seed).text();
    if (!why_rows_mix(text).empty()) continue;
    ++proved;
    const Tensor x = torch::randn({5, 4});
    const Tensor y = torch::randn({5, 2, 4});
    const Tensor right = RandomGraph::run(text, x, y)[0].toTensor()[seed % 5];
    for (const double poison : {1e4, std::nan("")}) {
      const Tensor poisoned_x = torch::randn({7, 4}) * poison;
      const Tensor poisoned_y = torch::randn({7, 2, 4}) * poison;
      const int place = (seed + 3) % 7;
      poisoned_x[place] = x[seed % 5];
      poisoned_y[place] = y[seed % 5];
      const Tensor found = RandomGraph::run(text, poisoned_x, poisoned_y)[0].toTensor()[place];
      ASSERT_TRUE(found.sizes() == right.sizes() && found.allclose(right, 1e-4, 1e-4)) << text;
    }
  }
  EXPECT_GT(proved, graphs / 5);
  EXPECT_LT(proved, graphs * 4 / 5);
}

}  // namespace

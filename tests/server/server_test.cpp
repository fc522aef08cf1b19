// rig::Server in this process. The Python tests beside this one drive `torchrig serve`.

#include <arpa/inet.h>

#include "tests/pool/served.h"
#include "tests/server/fuzzer.h"
#include "torchrig/core/posix.h"
#include "torchrig/server/backends/index_check.h"

namespace {

using rig::detail::Json;

struct Answer {
  int status;
  Json body;
};

Answer infer(const rig::Server& server, const std::string& model, const Json& inputs) {
  const rig::detail::Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{AF_INET, htons(server.port()), {htonl(INADDR_LOOPBACK)}, {}};
  EXPECT_EQ(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            0);
  const std::string body = Json{{"inputs", inputs}}.dump();
  std::string text = c10::str("POST /v2/models/", model,
                              "/infer HTTP/1.0\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
  EXPECT_EQ(::write(socket.get(), text.data(), text.size()), text.size());
  text.clear();
  std::array<char, 4096> piece{};
  for (ssize_t got = 0; (got = ::read(socket.get(), piece.data(), piece.size())) > 0;)
    text.append(piece.data(), got);
  return {std::stoi(text.substr(9, 3)), Json::parse(text.substr(text.find("\r\n\r\n")))};
}

Json input_named(const char* name, const Tensor& values) {
  const Tensor host = values.cpu();
  const std::vector data(host.data_ptr<float>(), host.data_ptr<float>() + host.numel());
  return {{"name", name}, {"datatype", "FP32"}, {"shape", host.sizes().vec()}, {"data", data}};
}

Tensor output_of(const Answer& answer, size_t index = 0) {
  const Json& output = answer.body.at("outputs").at(index);
  return torch::tensor(output.at("data").get<std::vector<float>>())
      .view(output.at("shape").get<std::vector<int64_t>>());
}

struct SumAndProduct : nn::Module {
  std::tuple<Tensor, Tensor> forward(const Tensor& a, const Tensor& b) {
    return {a + b + offset, a * b};
  }
  Tensor offset = register_buffer("offset", here::ones(1));
};

TEST(Server, ServesPooledModulesAndFunctions) {
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  rig::Server server({.port = 0, .threads = 2});
  const rig::ServedSignature two{{{"a", at::kFloat, {2}}, {"b", at::kFloat, {2}}},
                                 {{"sum", at::kFloat, {2}}, {"product", at::kFloat, {2}}}};
  server.add("both", pool.add(std::make_shared<SumAndProduct>()), two);
  const Tensor x = torch::tensor({1.5, 2.0});
  const Answer both = infer(server, "both", {input_named("b", x), input_named("a", 2 * x)});
  EXPECT_TRUE(same(output_of(both), (3 * x) + 1));
  EXPECT_TRUE(same(output_of(both, 1), 2 * x * x));

  const rig::ServedSignature one{{{"x", at::kFloat, {-1, 8}}}, {{"y", at::kFloat, {-1, 2}}}, 8};
  const Json rows = Json::array({input_named("x", torch::ones({3, 8}))});
  server.add("script", pool.add(make_script(0)), one);
  EXPECT_TRUE(close(output_of(infer(server, "script", rows)),
                    make_script(0)({here::ones({3, 8})}).toTensor()));
  server.add(
      "script",
      [](const std::vector<Tensor>& inputs) { return std::vector{inputs[0].slice(1, 0, 2)}; }, one);
  EXPECT_TRUE(same(output_of(infer(server, "script", rows)), torch::ones({3, 2})));
  server.remove("script");
  EXPECT_EQ(infer(server, "script", rows).status, 404);

  server.add("wrong", [](const std::vector<Tensor>& inputs) { return inputs; }, one);
  EXPECT_THAT(infer(server, "wrong", rows).body.value("error", ""),
              HasSubstr("signature says FP32 [-1, 2]"));
}

TEST(Server, RefusesAnIndexThatWouldEndTheDevice) {
  if (here::is_cpu()) GTEST_SKIP() << "it needs a device";
  const Tensor x = here::ones({3, 4});
  const std::vector<std::function<Tensor(const Tensor&)>> calls{
      [&](const Tensor& i) { return torch::embedding(x.t(), i); },
      [&](const Tensor& i) { return x.index_select(-1, i); },
      [&](const Tensor& i) { return x.gather(1, i.unsqueeze(0)); },
      [&](const Tensor& i) { return x.clone().scatter_(1, i.unsqueeze(0), 2); },
      [&](const Tensor& i) { return x.index({torch::indexing::Slice(), i}); },
      [&](const Tensor& i) { return x.clone().index_put_({1, i}, 2); },
      [&](const Tensor& i) { return x[0].take(i); },
      [&](const Tensor& i) { return torch::one_hot(i, 4); },
      [&](const Tensor& i) { return torch::cross_entropy_loss(x.slice(0, 1), i); }};
  for (const auto& call : calls) {
    const Tensor expected = call(here::tensor({0, 3}));
    const rig::detail::IndexCheck check(here::device());
    EXPECT_TRUE(same(call(here::tensor({0, 3})), expected));
    for (const int index : {4, -5}) {
      EXPECT_THAT(
          [&] { call(here::tensor({0, index})); },
          testing::ThrowsMessage<c10::IndexError>(HasSubstr(c10::str("the index ", index))));
    }
  }
}

struct RunningTotal : nn::Module {
  Tensor forward(const Tensor& x) { return total.add_(x).clone(); }
  Tensor total = register_buffer("total", here::zeros(1));
};

TEST(Server, SharesAPooledModulesStateOnlyOnPurpose) {
  rig::ModelPool pool({.device = here::device(), .capacity_bytes = 1 << 20});
  rig::Server server({.port = 0});
  const auto model = pool.add(std::make_shared<RunningTotal>());
  rig::ServedSignature signature{{{"x", at::kFloat, {1}}}, {{"y", at::kFloat, {1}}}};
  const Json one = Json::array({input_named("x", torch::ones(1))});
  server.add("total", model, signature);
  EXPECT_THAT(infer(server, "total", one).body.value("error", ""), HasSubstr("shared_state"));
  signature.shared_state = true;
  server.add("total", model, signature);
  for (const float expected : {1, 2})
    EXPECT_TRUE(same(output_of(infer(server, "total", one)), torch::full({1}, expected)));
}

TEST(Server, RefusesWhatItCouldNotServe) {
  rig::Server server({.port = 0});
  const auto echo = [](const std::vector<Tensor>& inputs) { return inputs; };
  EXPECT_THAT(error_of([&] { rig::Server({.port = server.port()}); }),
              HasSubstr("Choose a free port"));
  // An address for documentation, which no machine has, so nothing could listen on it.
  EXPECT_THAT(error_of([&] { rig::Server({.host = "192.0.2.1"}); }), HasSubstr("no token"));
  EXPECT_THAT(error_of([&] { rig::Server({.max_queue = 0}); }), HasSubstr("max_queue"));
  EXPECT_THAT(error_of([&] { server.add("a/b", echo, {}); }), HasSubstr("no slash"));
  EXPECT_THAT(error_of([&] { server.add("a", echo, {{{"x", at::kFloat, {2}}}, {}, 4}); }),
              HasSubstr("must be free"));
  EXPECT_THAT(error_of([&] { server.add("a", echo, {{{"x", at::kComplexFloat}}, {}}); }),
              HasSubstr("protocol lacks"));
}

TEST(DamagedRequests, AreDecodedOrRefused) {
  RequestFuzzer fuzzer(1);
  for (int kind = 0; kind < 3; ++kind) ASSERT_TRUE(fuzzer.try_one(/*damage=*/false)) << kind;
  int taken = 0;
  for (int i = 0; i < 20'000; ++i) taken += fuzzer.try_one() ? 1 : 0;
  EXPECT_THAT(taken, AllOf(testing::Gt(200), testing::Lt(10'000)));
}

}  // namespace

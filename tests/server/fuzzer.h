#pragma once

#include <random>

#include "torchrig/server/http/inference_bodies.h"

/// Damages valid requests at random, decodes them, and encodes their inputs as an answer. Anything
/// but success or a StatusError is a fault.
class RequestFuzzer {
 public:
  explicit RequestFuzzer(uint64_t seed) : random_(seed) {}

  /// Whether it was still taken.
  bool try_one(bool damage = true) {
    static const std::array<std::string, 3> seeds{
        R"({"id":"a\u00e9","inputs":[{"name":"x","shape":[2,3],"datatype":"FP32","data":[[1,2.5,-3e2],[NaN,0,1]]}]})",
        R"({"inputs":[{"data":[true,0],"name":"m","datatype":"BOOL","shape":[2]},{"name":"i","shape":[],"datatype":"UINT8","data":[255]}],"outputs":[{"name":"i"}]})",
        R"({"parameters":{"binary_data_output":true,"timeout":9},"inputs":[{"name":"h","shape":[1,2],"datatype":"FP16","parameters":{"binary_data_size":4}}]})"};
    const size_t kind = turn_++ % seeds.size();
    std::string body = seeds[kind];
    for (size_t changes = damage ? 1 + (random_() % 3) : 0; changes > 0; --changes) mutate(body);
    const std::string length =
        kind == 2 ? std::to_string(body.size() + (damage && random_() % 8 == 0 ? random_() % 9 : 0))
                  : "";
    try {
      const auto [request, form, timeout, text] =
          torchrig::detail::decode_request(body + (kind == 2 ? "abcd" : ""), length);
      return torchrig::detail::encode_reply(form, "m", "1", request.inputs).status == 200;
    } catch (const torchrig::detail::StatusError&) {
      return false;
    }
  }

 private:
  void mutate(std::string& body) {
    static const std::vector<std::string> words{"[",
                                                "]",
                                                "{",
                                                "}",
                                                ",",
                                                "0",
                                                "-1",
                                                "1e999",
                                                "null",
                                                "[]",
                                                "{}",
                                                "\"\"",
                                                "[[1]]",
                                                "true",
                                                "9223372036854775807",
                                                "4294967296",
                                                "\"data\":[1],",
                                                "\"shape\":[0],",
                                                "\xff",
                                                std::string(1, '\0')};
    const std::string& word = words[random_() % words.size()];
    const size_t at = random_() % (body.size() + 1);
    const size_t value = std::min(body.find(':', at), body.size() - 1) + 1;
    if (const uint64_t kind = random_() % 4; kind == 0) {
      body.erase(at, 1 + (random_() % 8));
    } else if (kind == 1) {
      body.insert(at, word);
    } else {
      const size_t from = kind == 2 ? at : value;
      body.replace(from, std::min(body.find_first_of(",}]", from), body.size()) - from, word);
    }
  }

  std::mt19937_64 random_;
  size_t turn_ = 0;
};

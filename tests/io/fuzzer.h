#pragma once

#include <random>

#include "tests/support/support.h"
#include "torchrig/core/values.h"

/// Damages valid files at random, and reads them. Anything but success or an Error is a fault.
class Fuzzer {
 public:
  explicit Fuzzer(uint64_t seed) : random_(seed) {
    torch::manual_seed(0);
    const Tensor shared = torch::randn({3, 4});
    const rig::NamedTensors tensors{{"a.weight", shared},
                                    {"b.weight", shared},
                                    {"count", torch::tensor(3)},
                                    {"empty", torch::empty({0, 2})},
                                    {"small", torch::ones(5).to(torch::kFloat8_e4m3fn)},
                                    {"wave", torch::ones(2, torch::kComplexDouble)}};
    rig::save_tensors(tensors, folder_ / "a.safetensors", {{"key", "value"}});
    rig::write_pack(rig::TensorFile(folder_ / "a.safetensors"), folder_ / "a.pack");
    const auto inner = rig::detail::make_dict(
        {{0, shared}, {"small", tensors["small"]}, {"pair", std::tuple(0.5, true)}});
    rig::save_object(
        rig::detail::make_dict({{"model", inner}, {"list", std::vector{shared, shared.t()}}}),
        folder_ / "a.pt");
    make_script(0).save(folder_ / "script.pt");
    for (const char* name : {"a.safetensors", "a.pack", "a.pt", "script.pt"}) {
      std::ifstream in(folder_ / name, std::ios::binary);
      seeds_.push_back(without_zip_checksums({std::istreambuf_iterator<char>(in), {}}));
    }
    seeds_.push_back(legacy_file());
    seeds_.emplace_back(R"({"weight_map": {"a.weight": "a.safetensors", "model.0": "a.pt"}})");
  }

  std::filesystem::path input() const { return folder_ / "input"; }

  /// Whether the file was still readable.
  bool try_one(bool damage = true) {
    std::string bytes = seeds_[turn_++ % seeds_.size()];
    for (size_t changes = damage ? 1 + (random_() % 3) : 0; changes > 0 && !bytes.empty();
         --changes)
      mutate(bytes);
    std::filesystem::remove(input());
    std::ofstream(input(), std::ios::binary) << bytes;
    const Warnings quiet;
    try {
      const rig::TensorFile file(input());
      for (const auto& item : file.read_all(random_() % 2 == 0)) item->clone();
      if (file.format().starts_with("torch")) rig::load_object(input());
      return true;
    } catch (const rig::Error&) {
      return false;
    }
  }

  size_t kinds() const { return seeds_.size(); }

 private:
  // With its checksum in place, no damage to a pickle would reach the parser.
  static std::string without_zip_checksums(std::string bytes) {
    for (size_t at = 0; (at = bytes.find("PK\7\10", at + 1)) != std::string::npos;)
      bytes.replace(at + 4, 4, 4, '\0');
    return bytes;
  }

  // {"w": two float32 zeros}, as PyTorch wrote it before 1.6.
  static std::string legacy_file() {
    using namespace std::string_literals;
    return "\x80\2\x8a\n\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\2M\xe9\3.\x80\2}.\x80\2}"
           "q\0U\1w"
           "ctorch._utils\n_rebuild_tensor_v2\nq\1(("
           "U\7storagectorch\nFloatStorage\nU\1kU\3cpuK\2NtQK\0K\2\x85K\1\x85\x89}tRs."
           "\x80\2]U\1ka.\2\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"s;
  }

  void mutate(std::string& bytes) {
    // Headers come first, and a zip's directory last.
    const size_t near = random_() % std::min<size_t>(bytes.size(), 900);
    const size_t at = random_() % 4 == 0 ? bytes.size() - 1 - near : near;
    static const std::vector<std::string> words{"\xff\xff\xff\xff\xff\xff\xff\x7f",
                                                "\xff\xff\xff\xff",
                                                std::string(4, '\0'),
                                                "9223372036854775807",
                                                "-1",
                                                "[[[[",
                                                "null",
                                                "h\1",
                                                "q\1",
                                                "(",
                                                "t",
                                                "R",
                                                "b",
                                                "0"};
    const std::string& word = words[random_() % words.size()];
    switch (random_() % 8) {
      case 0:
        bytes.resize(at);
        break;
      case 1:
        bytes.erase(at, 1 + (random_() % 8));
        break;
      case 2:
        bytes.insert(at, word);
        break;
      case 3:
      case 4:
        bytes.replace(at, word.size(), word);
        break;
      case 5:
        bytes[at] = static_cast<char>(bytes[at] + 1);
        break;
      default:
        bytes[at] = static_cast<char>(random_());
    }
  }

  TempFolder folder_;
  std::mt19937_64 random_;
  std::vector<std::string> seeds_;
  size_t turn_ = 0;
};

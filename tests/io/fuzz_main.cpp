// fuzz_files SECONDS [SEED]

#include <chrono>
#include <iostream>

#include "tests/exported/fuzzer.h"
#include "tests/io/fuzzer.h"
#include "tests/server/fuzzer.h"
#include "tests/text/fuzzer.h"

int main(int argc, char** argv) try {
  using Clock = std::chrono::steady_clock;
  const uint64_t seed = argc > 2 ? std::stoull(argv[2]) : std::random_device()();
  Fuzzer fuzzer(seed);
  ProgramFuzzer programs(seed);
  RequestFuzzer requests(seed);
  TokenizerFuzzer tokenizers(seed);
  std::cout << "seed " << seed << "; after a crash, the input is " << fuzzer.input() << " or "
            << programs.input() << '\n'
            << std::flush;
  const auto end = Clock::now() + std::chrono::seconds(argc > 1 ? std::stoll(argv[1]) : 60);
  int64_t tried = 0;
  int64_t readable = 0;
  for (; Clock::now() < end; ++tried) {
    const bool is_read = tried % 200 == 0  ? programs.try_one()
                         : tried % 10 == 0 ? fuzzer.try_one()
                         : tried % 50 == 1 ? tokenizers.try_one()
                                           : requests.try_one();
    readable += is_read ? 1 : 0;
  }
  std::cout << tried << " damaged files and requests: " << readable
            << " were read, and the rest refused\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "an exception that is no rig::Error: " << error.what() << '\n';
  return 1;
}

// An operator for `torchrig serve --library`, as in tests/serving.py.

#include <sys/prctl.h>

#include <csignal>
#include <thread>

#include <ATen/core/Tensor.h>
#include <torch/library.h>

// Only a worker ends with its parent.
static bool is_worker() {
  int signal = 0;
  return ::prctl(PR_GET_PDEATHSIG, &signal) == 0 && signal != 0;
}

// By the least of x: -1 crashes, -2 writes to the weight, -3 throws, -4 reads out of range, -5
// crashes only a worker, and below -10 it sleeps for that many milliseconds. Else it gives a copy.
TORCH_LIBRARY(faulty, library) {
  library.def("obey(Tensor x, Tensor weight) -> Tensor",
              [](const at::Tensor& x, const at::Tensor& weight) {
                const int order = x.min().item<int>();
                if (order == -1) std::ignore = std::raise(SIGSEGV);
                if (order == -5 && is_worker()) std::ignore = std::raise(SIGSEGV);
                if (order == -2) *weight.data_ptr<float>() = 0;
                if (order == -3) throw std::runtime_error("as ordered");
                if (order == -4) return x.index_select(0, x.new_full({1}, 1000, at::kLong));
                if (order < -10) std::this_thread::sleep_for(std::chrono::milliseconds(-order));
                return x.clone();
              });
}

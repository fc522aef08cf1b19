#pragma once

#include <torchrig/torchrig.h>

namespace rig = torchrig;

// Our side of each benchmark. Each takes its name and then its arguments, and prints JSON.
namespace bench_c_api {
int run(char** argv);
}
namespace bench_checkpoint {
int run(char** argv);
}
namespace bench_exported {
int run(char** argv);
}
namespace bench_io {
int run(char** argv);
}
namespace bench_optim {
int run(char** argv);
}
namespace bench_products {
int run(char** argv);
}
namespace bench_server {
int run(char** argv);
}
namespace bench_switch {
int run(char** argv);
}
namespace bench_train {
int run(char** argv);
}

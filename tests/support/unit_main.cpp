#include "tests/support/run_tests.h"

int main(int argc, char** argv) {
  return run_tests(argc, argv, /*needs_world=*/false);
}

#include <unistd.h>

#include <array>
#include <filesystem>
#include <iostream>

#include "cli/commands.h"
#include "torchrig/core/environment.h"
#include "torchrig/core/text.h"

namespace torchrig::cli {
namespace {

std::filesystem::path in_prefix(const char* relative) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe");
  return std::filesystem::weakly_canonical(program.parent_path() / TORCHRIG_BIN_TO_PREFIX /
                                           relative);
}

std::filesystem::path installed_package() {
  auto folder = in_prefix(TORCHRIG_PACKAGE_DIR);
  if (!std::filesystem::exists(folder))
    detail::fail("This program is not part of an installation, which would have ",
                 detail::quote(folder.string()),
                 ". Install the wheel, or run `./dev install PREFIX`, and use that torchrig.");
  return folder;
}

}  // namespace

int print_cmake_dir() {
  std::cout << installed_package().string() << '\n';
  return 0;
}

int print_prefix() {
  installed_package();
  std::cout << in_prefix(".").string() << '\n';
  return 0;
}

int export_with_python(std::vector<char*> arguments) {
  std::string path = in_prefix(TORCHRIG_PYTHON_DIR);
  if (const auto others = detail::env_text("PYTHONPATH")) path += ':' + *others;
  ::setenv("PYTHONPATH", path.c_str(), /*overwrite=*/1);
  std::array<std::string, 4> words{"python3", "-m", "torchrig", "export"};
  for (size_t i = 0; i < words.size(); ++i)
    arguments.insert(arguments.begin() + i, words[i].data());
  arguments.push_back(nullptr);
  ::execvp(arguments[0], arguments.data());
  detail::fail("Exporting needs python3 with torch, which cannot be started: ",
               detail::SystemCause(), ". Put it on the PATH.");
}

}  // namespace torchrig::cli

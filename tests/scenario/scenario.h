#pragma once

#include <map>
#include <string>

#include <torch/torch.h>
#include <torchrig/torchrig.h>

namespace rig = torchrig;

/// The key=value words of the command line.
struct Args {
  std::map<std::string, std::string> values;

  std::string text(const std::string& key, const std::string& otherwise = "") const {
    return values.contains(key) ? values.at(key) : otherwise;
  }
  double real(const std::string& key, double otherwise = 0) const {
    return values.contains(key) ? std::stod(values.at(key)) : otherwise;
  }
  int64_t integer(const std::string& key, int64_t otherwise = 0) const {
    return values.contains(key) ? std::stoll(values.at(key)) : otherwise;
  }
  bool flag(const std::string& key) const { return integer(key) != 0; }
};

void train(const Args& args);
void optimize(const Args& args);
void fault(const Args& args);
void resumable_job(const Args& args);

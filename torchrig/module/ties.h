#pragma once

#include <string>
#include <vector>

#include "torchrig/module/module_view.h"

#pragma GCC visibility push(default)
namespace torchrig {

/// Sets of dotted names. The names in a set stand for the same elements.
using Ties = std::vector<std::vector<std::string>>;

/// Makes `name` another name for the parameter or buffer `source`: one value, one gradient.
///
/// In stock layers and TorchScript modules both become one tensor. A member of your own class
/// cannot be rebound from outside, so it shares the source's memory and passes its gradient on to
/// the source, and its own grad() stays undefined.
void tie(const ModuleView& module, const std::string& name, const std::string& source);

/// The ties by one tensor, one submodule or shared memory.
Ties find_ties(const ModuleView& module);

/// Ties again what has come apart. Each set takes the value of its first name.
void retie(const ModuleView& module, const Ties& ties);

/// The parameters that are registered in a stock layer but that it no longer uses, as after
/// `head->weight = embed->weight`. They are counted and saved, but never trained: use tie().
std::vector<std::string> find_orphans(const ModuleView& module);

}  // namespace torchrig
#pragma GCC visibility pop

#include "torchrig/server/scheduling/status.h"

#include <c10/util/Exception.h>

namespace torchrig::detail {
namespace {

constexpr std::string_view kScriptTrace = "Traceback of TorchScript";

// "/usr/lib/a.so" becomes "a.so".
std::string without_folders(const std::string& text) {
  constexpr std::string_view kBeforePath = " \n\"'([=";
  std::string kept;
  for (size_t at = 0; at < text.size();) {
    if (text[at] == '/' && (at == 0 || kBeforePath.find(text[at - 1]) != std::string_view::npos)) {
      const size_t last = text.rfind('/', text.find_first_of(" \n\"')]", at));
      if (last > at) at = last + 1;
    }
    if (at < text.size()) kept += text[at++];
  }
  return kept;
}

}  // namespace

std::string reason_for_clients(const std::exception& error) {
  std::string text = reason(error);
  text.erase(std::min(text.find("\nframe #"), text.size()));
  text.erase(text.find_last_not_of('\n') + 1);
  // TorchScript's message starts with the model's source.
  if (text.find(kScriptTrace) != std::string::npos) text.erase(0, text.rfind('\n') + 1);
  if (const size_t start = text.find("[enforce fail at "); start != std::string::npos)
    text.erase(start, text.find(']', start) + 2 - start);
  return without_folders(text.substr(0, 2000));
}

StatusError status_error_for(const std::exception& error) {
  if (const auto* status_error = dynamic_cast<const StatusError*>(&error)) return *status_error;
  const std::string text = reason_for_clients(error);
  // TorchScript replaces an exception's type.
  const bool is_clients = dynamic_cast<const c10::IndexError*>(&error) != nullptr ||
                          dynamic_cast<const c10::ValueError*>(&error) != nullptr ||
                          (reason(error).find(kScriptTrace) != std::string::npos &&
                           text.find("out of range") != std::string::npos);
  return StatusError(is_clients ? Status::InvalidArgument : Status::ModelFailed,
                     "The model failed: ", text);
}

}  // namespace torchrig::detail

#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include <c10/core/Device.h>

#include "torchrig/io/json.h"

namespace torchrig::c_api {

/// The JSON options of one call. Each read() leaves `value` as it is if its key is missing.
class Options {
 public:
  /// Null and "" have no keys.
  explicit Options(const char* text);

  void read(const char* key, bool& value);
  void read(const char* key, int& value);
  /// No option is negative.
  void read(const char* key, double& value);
  void read(const char* key, std::tuple<double, double>& value);
  void read(const char* key, std::string& value);
  void read(const char* key, std::optional<c10::Device>& value);

  /// Call after the reads. Throws for a key that none of them asked for.
  void require_no_others() const;

 private:
  /// Null if the key is missing. Throws unless the value `fits`.
  const detail::Json* find(const char* key, const char* expected,
                           bool (*fits)(const detail::Json&));

  detail::Json given_ = detail::Json::object();
  std::vector<std::string> known_;
};

}  // namespace torchrig::c_api

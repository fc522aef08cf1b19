#include <unistd.h>

#include <chrono>

#include "torchrig/comm/current.h"
#include "torchrig/io/checksum.h"
#include "torchrig/io/file.h"
#include "torchrig/report/metrics.h"

// An event file is a sequence of TFRecords, each a protocol buffer of TensorFlow's Event.
namespace torchrig {
namespace {

template <typename Number>
std::string raw_bytes(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// CRC-32C, rotated and offset as TFRecord wants.
std::string masked_crc(const std::string& bytes) {
  return raw_bytes<uint32_t>(std::rotr(detail::crc32(bytes, detail::kCastagnoli), 15) +
                             0xa282ead8U);
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7U) bytes += static_cast<char>(value | 128U);
  return bytes + static_cast<char>(value);
}

std::string integer_field(unsigned number, int64_t value) {
  return varint(number << 3U) + varint(value);
}

template <typename Real>
std::string real_field(unsigned number, Real value) {
  return varint(number << 3U | (sizeof value == 8 ? 1U : 5U)) + raw_bytes(value);
}

std::string bytes_field(unsigned number, const std::string& bytes) {
  return varint(number << 3U | 2U) + varint(bytes.size()) + bytes;
}

enum EventField : uint8_t {
  kWallTime = 1,
  kStep = 2,
  kFileVersion = 3,
  kSummary = 5,
  kSessionLog = 7
};

}  // namespace

EventLog::EventLog(const std::filesystem::path& folder, std::optional<int64_t> first_step,
                   const std::optional<Communicator>& ranks) {
  if (!detail::is_first_rank(ranks)) return;
  // TensorBoard reads files in the order of their names.
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  path_ = folder / detail::concat("events.out.tfevents.", now / std::chrono::seconds(1), '.',
                                  now / std::chrono::nanoseconds(1), '.', ::getpid());
  std::error_code ignored;  // The first write gives the reason.
  std::filesystem::create_directories(folder, ignored);
  file_.open(path_, std::ios::binary);
  write_event(0, bytes_field(kFileVersion, "brain.Event:2"));
  // TensorBoard drops the steps from a start event on, except at a folder's first. An earlier run
  // may have written none.
  for (int i = 0; first_step && i < 2; ++i)
    write_event(*first_step, bytes_field(kSessionLog, integer_field(1, 1)));  // status: START
}

void EventLog::add(const std::string& name, double value, int64_t step) {
  add({{name, value}}, step);
}

void EventLog::add(const std::map<std::string, double>& values, int64_t step) {
  if (path_.empty()) return;
  std::string summary;
  for (const auto& [name, value] : values) {
    summary += bytes_field(1, bytes_field(1, name) + real_field(2, static_cast<float>(value)));
  }
  write_event(step, bytes_field(kSummary, summary));
}

void EventLog::write_event(int64_t step, const std::string& fields) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string event =
      real_field(kWallTime, now.count()) + integer_field(kStep, step) + fields;
  const std::string length = raw_bytes<uint64_t>(event.size());
  file_ << length << masked_crc(length) << event << masked_crc(event) << std::flush;
  if (!file_) detail::fail_on(path_, "cannot write it: ", detail::SystemCause(), '.');
}

}  // namespace torchrig

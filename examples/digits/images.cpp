#include "digits/images.h"

#include <zlib.h>

#include <array>
#include <charconv>
#include <memory>
#include <sstream>
#include <stdexcept>

#include <ATen/ATen.h>

namespace {

namespace fs = std::filesystem;

constexpr size_t kLargestFile = size_t{1} << 31;

[[noreturn]] void reject(const fs::path& path, const std::string& why) {
  throw std::runtime_error(path.string() + ": " + why);
}

// zlib passes a file that is not gzipped through as it is.
std::string read_bytes(const fs::path& path) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(
      fs::is_regular_file(path) ? gzopen(path.c_str(), "rb") : nullptr, &gzclose);
  if (!file) reject(path, "cannot open it. Give a folder of MNIST-format files, or a CSV file.");
  std::string bytes;
  std::array<char, 65536> buffer{};
  for (int got = 1; got > 0;) {
    got = gzread(file.get(), buffer.data(), buffer.size());
    int error = Z_OK;
    gzerror(file.get(), &error);
    if (error != Z_OK) reject(path, "it is truncated or damaged. Download it again.");
    bytes.append(buffer.data(), got);
    if (bytes.size() > kLargestFile) reject(path, "it is past the limit of 2 GiB.");
  }
  return bytes;
}

// An IDX file is 0, 0, 8 for bytes, the number of dimensions, their big-endian sizes, and the data.
at::Tensor read_idx(const fs::path& folder, const std::string& stem, size_t dimensions) {
  const std::string ending = "idx" + std::to_string(dimensions) + "-ubyte";
  fs::path path;
  for (const char* joint : {"-", "."}) {
    for (const char* zipped : {".gz", ""}) {
      const fs::path candidate = folder / (stem + joint).append(ending).append(zipped);
      if (fs::is_regular_file(candidate)) path = candidate;
    }
  }
  if (path.empty()) reject(folder, "it has no " + stem + '-' + ending + ", with or without .gz.");
  std::string bytes = read_bytes(path);
  const size_t header = 4 + (4 * dimensions);
  if (bytes.size() < header ||
      bytes.substr(0, 4) != std::string{0, 0, 8, static_cast<char>(dimensions)}) {
    reject(path, "not an MNIST-format file. Download it again.");
  }
  std::vector<int64_t> shape(dimensions);
  double expected = 1;
  for (size_t d = 0; d < dimensions; ++d) {
    for (size_t i = 0; i < 4; ++i)
      shape[d] = (shape[d] * 256) + static_cast<unsigned char>(bytes[4 + (4 * d) + i]);
    expected *= static_cast<double>(shape[d]);
  }
  if (expected == 0 || expected != static_cast<double>(bytes.size() - header)) {
    reject(path, "it is empty or truncated, or its header is wrong. Download it again.");
  }
  return at::from_blob(bytes.data() + header, shape, at::kByte).clone();
}

Images read_mnist_part(const fs::path& folder, const std::string& part) {
  const at::Tensor pixels = read_idx(folder, part + "-images", 3);
  const at::Tensor labels = read_idx(folder, part + "-labels", 1);
  if (pixels.size(0) != labels.size(0))
    reject(folder, "the numbers of " + part + " images and labels differ.");
  if (std::min(pixels.size(1), pixels.size(2)) < 4)
    reject(folder, "the images must be at least 4 by 4.");
  return {pixels.unsqueeze(1).to(at::kFloat).div_(255), labels.to(at::kLong)};
}

struct Row {
  std::vector<float> numbers;
  size_t other_words = 0;
};

// Any of the usual characters may separate and quote the cells.
Row parse_row(std::string line) {
  for (char& c : line) {
    if (std::string_view(",;\"\t\r\x1a").find(c) != std::string_view::npos) c = ' ';
  }
  std::istringstream words(line);
  Row row;
  for (std::string word; words >> word;) {
    float number = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    if (error == std::errc() && *end == '\0') {
      row.numbers.push_back(number);
    } else {
      ++row.other_words;
    }
  }
  return row;
}

Split read_csv(const fs::path& path) {
  std::string text = read_bytes(path);
  // Digits and separators are ASCII in UTF-8 and in UTF-16, so the other bytes can go.
  std::erase_if(text, [](unsigned char c) { return c == 0 || c >= 0x80; });
  std::istringstream lines(text);
  const char line_end = text.find('\n') == std::string::npos ? '\r' : '\n';
  std::vector<float> values;
  size_t number = 0;
  for (std::string line; std::getline(lines, line, line_end);) {
    ++number;
    const auto [row, other_words] = parse_row(line);
    // A title or a header is mostly text; a row with a bad cell is mostly numbers.
    const bool is_heading = values.empty() && other_words > 0 && row.size() < other_words + 32;
    if ((row.empty() && other_words == 0) || line.starts_with('#') || is_heading) continue;
    if (other_words > 0 || row.size() != 65 || row.back() != std::floor(row.back()) ||
        !std::ranges::all_of(row, [](float v) { return v >= 0 && v <= 16; })) {
      reject(path,
             "line " + std::to_string(number) + " should be 64 pixels from 0 to 16, and a label.");
    }
    values.insert(values.end(), row.begin(), row.end());
  }
  const at::Tensor rows = at::tensor(values).view({std::ssize(values) / 65, 65});
  if (rows.size(0) < 10) reject(path, "it needs at least 10 rows of 64 pixels and a label.");
  const auto images = [](const at::Tensor& part) {
    return Images{part.slice(1, 0, 64).reshape({-1, 1, 8, 8}) / 16,
                  part.select(1, 64).to(at::kLong)};
  };
  const at::Tensor held_out = at::arange(rows.size(0)) % 5 == 4;
  return {images(rows.index({~held_out})), images(rows.index({held_out}))};
}

}  // namespace

Split read_images(const fs::path& path) {
  if (!fs::is_directory(path)) return read_csv(path);
  Split split{read_mnist_part(path, "train"), read_mnist_part(path, "t10k")};
  if (split.train.pixels.sizes().slice(1) != split.test.pixels.sizes().slice(1)) {
    reject(path, "the training and test images differ in size.");
  }
  return split;
}

#include "digits/images.h"

#include <zlib.h>

#include <array>
#include <charconv>
#include <memory>
#include <optional>
#include <sstream>
#include <stdexcept>

#include <ATen/ATen.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>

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

// Digits and separators are ASCII in every encoding. Other characters become question marks, but
// for byte-order marks, invisible spaces and curly quotes, which go.
std::string ascii_of(const std::string& bytes) {
  rapidjson::MemoryStream memory(bytes.data(), bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> stream(memory);
  std::u32string units;
  const unsigned mask = stream.GetType() == rapidjson::kUTF8 ? 0xff : ~0U;
  while (stream.Peek() != 0 || memory.Tell() < bytes.size())
    units += static_cast<char32_t>(stream.Take() & mask);
  constexpr auto kHarmless = std::to_array<std::u32string_view>(
      {U"\xEF\xBB\xBF", U"\xC2\xA0", U"\xE2\x80\x8B", U"\xE2\x80\x9C", U"\xE2\x80\x9D", U"\xFEFF",
       U"\xA0", U"\x200B", U"\x201C", U"\x201D"});
  std::string text;
  for (std::u32string_view rest = units; !rest.empty();) {
    const auto* skipped =
        std::ranges::find_if(kHarmless, [&](auto mark) { return rest.starts_with(mark); });
    if (skipped == kHarmless.end() && rest[0] != 0)
      text += rest[0] < 0x80 ? static_cast<char>(rest[0]) : '?';
    rest.remove_prefix(skipped == kHarmless.end() ? 1 : skipped->size());
  }
  return text;
}

struct Cell {
  size_t column;
  std::string word;
  std::optional<float> number;

  // What a spreadsheet or a table library puts where a number should be, such as #DIV/0!.
  bool is_failed_number() const {
    return (word.size() > 2 && word[0] == '#' && std::isdigit(word[1]) == 0) ||
           word.starts_with("Err:") || word == "NA" || word == "N/A" || word == "NULL" ||
           word == "null" || word == "None" || word == "?";
  }
};

// Any of the usual characters may separate and quote the cells. Empty ones are left out.
std::vector<Cell> parse_row(const std::string& line) {
  constexpr const char* kBetweenCells = ",;\t \"\r\x1a";
  std::vector<Cell> cells;
  size_t column = 1;
  for (size_t end = 0, start = 0;
       (start = line.find_first_not_of(kBetweenCells, end)) != std::string::npos;) {
    const auto separators =
        std::ranges::count_if(std::string_view(line).substr(end, start - end),
                              [](char c) { return c == ',' || c == ';' || c == '\t'; });
    column += std::max<size_t>(separators, cells.empty() ? 0 : 1);
    end = std::min(line.find_first_of(kBetweenCells, start), line.size());
    float number = 0;
    const auto parsed = std::from_chars(line.data() + start, line.data() + end, number);
    const bool is_number = parsed.ec == std::errc() && parsed.ptr == line.data() + end;
    cells.push_back({column, line.substr(start, end - start),
                     is_number ? std::optional(number) : std::nullopt});
  }
  return cells;
}

// A title or a header is mostly text; a row with a bad cell is mostly numbers.
bool holds_data(const std::string& line, const std::vector<Cell>& cells, bool is_first) {
  const auto words = std::ranges::count(cells, std::optional<float>(), &Cell::number);
  const auto failed = std::ranges::count_if(cells, &Cell::is_failed_number);
  if (failed > 0 && std::ssize(cells) - words + failed >= 32 && !line.starts_with("# "))
    return true;
  const bool is_heading = is_first && words > 0 && std::ssize(cells) < (2 * words) + 32;
  return !cells.empty() && !line.starts_with('#') && !is_heading;
}

// Empty if the row is right.
std::string fault_in(const std::vector<Cell>& cells) {
  for (size_t i = 0; i < cells.size(); ++i) {
    const float value = cells[i].number.value_or(-1);
    if (cells.size() < 65 && cells[i].column != i + 1)
      return "column " + std::to_string(i + 1) + " is empty";
    if (value >= 0 && value <= 16 && (i != 64 || value == std::floor(value))) continue;
    std::string word = cells[i].word.substr(0, 20);
    std::ranges::replace_if(word, [](char c) { return std::isprint(c) == 0; }, '?');
    return "column " + std::to_string(cells[i].column) + " is \"" + word + '"';
  }
  return cells.size() == 65 ? "" : "it has " + std::to_string(cells.size()) + " columns";
}

Split read_csv(const fs::path& path) {
  const std::string text = ascii_of(read_bytes(path));
  std::istringstream lines(text);
  const char line_end = text.find('\n') == std::string::npos ? '\r' : '\n';
  std::vector<float> values;
  size_t number = 0;
  for (std::string line; std::getline(lines, line, line_end);) {
    ++number;
    const std::vector<Cell> cells = parse_row(line);
    if (!holds_data(line, cells, values.empty())) continue;
    if (const std::string fault = fault_in(cells); !fault.empty()) {
      reject(path, "line " + std::to_string(number) +
                       " should be 64 pixels from 0 to 16, and a label, but " + fault + '.');
    }
    for (const Cell& cell : cells) values.push_back(cell.number.value_or(0));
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

#include "torchrig/checkpoint/shared_pieces.h"

#include <unordered_map>

#include "torchrig/core/tensors.h"
#include "torchrig/core/warnings.h"
#include "torchrig/io/checksum.h"
#include "torchrig/io/file.h"
#include "torchrig/io/stored_tensor.h"

namespace torchrig::detail {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLeastPieceBytes = 64 << 10;
// A reader holds all pieces open, so these keep their number far below the limit on descriptors.
constexpr uint64_t kPiecesOfWholeSet = 64;
constexpr size_t kMostLinks = 256;

// A tensor under all its tied names.
struct Member {
  at::Tensor tensor;
  std::vector<std::string> names;
  std::string digest = {};
  bool is_stable = false;
  std::string piece = {};  // Empty until it has been written or linked.
};

using Piece = std::vector<Member*>;

uint64_t bytes_in(const Piece& piece) {
  uint64_t bytes = 0;
  for (const Member* member : piece) bytes += member->tensor.nbytes();
  return bytes;
}

std::string digest_of(const std::string& text) {
  return checksum(std::as_bytes(std::span(text)));
}

// One call of write_shared_pieces().
class PieceWriter {
 public:
  PieceWriter(const TensorSet& set, std::string stem, fs::path folder)
      : stem_(std::move(stem)), folder_(std::move(folder)) {
    const std::vector<size_t> first = first_of_same(set.tensors.values());
    std::vector<size_t> member_of(first.size());
    for (size_t i = 0; i < first.size(); ++i) {
      const auto& [name, tensor] = set.tensors[i].pair();
      require_saveable(tensor, quote(name));
      member_of[i] = first[i] == i ? members_.size() : member_of[first[i]];
      if (first[i] == i) members_.push_back({tensor, {}, {}, set.frozen.contains(name)});
      members_[member_of[i]].names.push_back(name);
    }
    for (Member& member : members_) {
      member.digest =
          digest_of(concat(dump_json(member.names), member.tensor.dtype(), member.tensor.sizes(),
                           checksum(bytes_of(plain_cpu(member.tensor)))));
      total_bytes_ += member.tensor.nbytes();
    }
  }

  void link_unchanged(const fs::path& previous) {
    Manifest manifest;
    std::map<std::string, Piece> whole;
    try {
      manifest = Manifest::read(previous);
      whole = unchanged_pieces(read_json(InputFile(previous / index_name(stem_))));
    } catch (const std::exception&) {
      return;  // There is nothing to share with.
    }
    std::multimap<uint64_t, std::string, std::greater<>> by_size;
    for (const auto& [name, piece] : whole) by_size.emplace(bytes_in(piece), name);
    for (const auto& [bytes, name] : by_size) {
      if (files_.size() == kMostLinks) break;
      // Damage must not pass on to a new checkpoint.
      if (name != name_of(whole[name]) || !fs::is_regular_file(previous / name) ||
          FileRecord::of(previous / name) != manifest.files[name])
        continue;
      if (::link((previous / name).c_str(), (folder_ / name).c_str()) != 0) {
        warn_once(concat("Checkpoints cannot share unchanged tensors, as that needs hard links: ",
                         SystemCause(), '.'));
        continue;
      }
      files_[name] = manifest.files[name];
      for (Member* member : whole[name]) member->piece = name;
    }
  }

  // A large tensor gets a piece of its own. Small ones go with others that are as likely to change.
  void write_rest() {
    const uint64_t enough = std::max(kLeastPieceBytes, total_bytes_ / kPiecesOfWholeSet);
    for (const bool stable : {true, false}) {
      Piece open;
      uint64_t bytes = 0;
      for (Member& member : members_) {
        if (!member.piece.empty() || member.is_stable != stable) continue;
        if (member.tensor.nbytes() >= enough) {
          write({&member});
          continue;
        }
        open.push_back(&member);
        bytes += member.tensor.nbytes();
        if (bytes < enough) continue;
        write(std::exchange(open, {}));
        bytes = 0;
      }
      if (!open.empty()) write(open);
    }
  }

  FileRecords write_index() && {
    Json index{{"metadata", {{"total_size", total_bytes_}}}};
    for (const Member& member : members_) {
      index["weight_map"][member.names[0]] = member.piece;
      index["digests"][member.names[0]] = member.digest;
    }
    write_json(index, folder_ / index_name(stem_));
    files_[index_name(stem_)] = FileRecord::of(folder_ / index_name(stem_));
    return std::move(files_);
  }

 private:
  // Those of an earlier index, with the members that have not changed since. A piece's name tells
  // whether these are all that it has.
  std::map<std::string, Piece> unchanged_pieces(const Json& index) {
    std::map<std::string, Piece> pieces;
    for (Member& member : members_) {
      const auto digest = index.at("digests").find(member.names[0]);
      if (digest == index["digests"].end()) continue;
      member.is_stable = digest->get<std::string>() == member.digest;
      if (member.is_stable)
        pieces[index.at("weight_map").at(member.names[0]).get<std::string>()].push_back(&member);
    }
    return pieces;
  }

  std::string name_of(const Piece& piece) const {
    std::string digests;
    for (const Member* member : piece) digests += member->digest;
    return concat(stem_, '.', digest_of(digests), ".safetensors");
  }

  void write(const Piece& piece) {
    const std::string name = name_of(piece);
    NamedTensors tensors;
    for (Member* member : piece) {
      member->piece = name;
      for (const std::string& key : member->names) tensors.insert(key, member->tensor);
    }
    save_tensors(tensors, folder_ / name);
    files_[name] = FileRecord::of(folder_ / name);
  }

  std::string stem_;
  fs::path folder_;
  std::vector<Member> members_;
  uint64_t total_bytes_ = 0;
  FileRecords files_;
};

}  // namespace

std::string index_name(const std::string& stem) {
  return stem + ".safetensors.index.json";
}

bool is_worth_sharing(const TensorSet& set) {
  uint64_t bytes = 0;
  for (const auto& item : set.tensors) bytes += item->nbytes();
  return bytes >= kLeastPieceBytes;
}

FileRecords write_shared_pieces(const TensorSet& set, const std::string& stem,
                                const fs::path& folder, const fs::path& previous) {
  PieceWriter writer(set, stem, folder);
  writer.link_unchanged(previous);
  writer.write_rest();
  return std::move(writer).write_index();
}

}  // namespace torchrig::detail

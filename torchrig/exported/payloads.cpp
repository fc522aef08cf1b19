#include "torchrig/exported/payloads.h"

#include <deque>

#include <ATen/ATen.h>

#include "torchrig/core/intercept.h"
#include "torchrig/core/tensors.h"

namespace torchrig::detail {
namespace {

using Payload = Pt2Archive::Payload;

// Tensors that share their memory, but not their part in autograd, are no tie.
auto place_of(const Payload& payload) {
  const StoredTensor& stored = payload.stored;
  return std::tuple(stored.start, stored.dtype, stored.sizes, stored.strides, payload.is_parameter,
                    payload.requires_grad);
}

at::Tensor allocate_like(const StoredTensor& stored, at::Device device) {
  const auto options = at::dtype(stored.dtype).device(device);
  const bool is_dense = std::cmp_equal(stored.extent(), stored.nbytes()) &&
                        std::ranges::count(stored.strides, 0) == 0;
  return is_dense ? at::empty_strided(stored.sizes, stored.strides, options)
                  : at::empty(stored.sizes, options);
}

StoredTensor whole_record(const StoredTensor& stored) {
  return {.name = stored.name,
          .dtype = at::kByte,
          .sizes = {static_cast<int64_t>(stored.blob->size)},
          .strides = {1},
          .blob = stored.blob};
}

at::Tensor view_in_record(const StoredTensor& stored, const at::Tensor& record) {
  return stored.view_in(record.slice(0, static_cast<int64_t>(stored.start)));
}

// An expanded tensor has each of its elements once in the record.
void write_into_record(const StoredTensor& stored, at::Tensor value, const at::Tensor& record) {
  at::Tensor place = view_in_record(stored, record);
  for (int64_t d = 0; d < place.dim(); ++d) {
    if (place.stride(d) != 0 || place.size(d) == 0) continue;
    place = place.narrow(d, 0, 1);
    value = value.narrow(d, 0, 1);
  }
  place.copy_(value);
}

at::Tensor new_record(const std::vector<const Payload*>& payloads, const NamedTensors& tensors,
                      const ValuesOf& values_of, const Pt2Archive& archive) {
  std::map<std::string, at::Tensor> values;
  for (const Payload* payload : payloads)
    values.emplace(payload->stored.name, values_of(tensors[payload->stored.name]));
  const StoredTensor& first = payloads[0]->stored;
  const at::Tensor record = whole_record(first).read();
  for (const Payload* payload : payloads) {
    const at::Tensor& value = values.at(payload->stored.name);
    require_saveable(value, quote(payload->stored.name));
    if (value.sizes() != at::IntArrayRef(payload->stored.sizes)) {
      fail_on(archive.path(), quote(payload->stored.name), " now has shape ", value.sizes(),
              ", but was exported with ", at::IntArrayRef(payload->stored.sizes),
              ". Write the weights with save() instead.");
    }
    write_into_record(payload->stored, value, record);
  }
  for (const Payload* payload : payloads) {
    const StoredTensor& stored = payload->stored;
    const auto saved = [&] { return plain_cpu(view_in_record(stored, record)); };
    if ((payloads.size() > 1 || std::cmp_less(stored.extent(), stored.nbytes())) &&
        !std::ranges::equal(bytes_of(saved()),
                            bytes_of(plain_cpu(values.at(stored.name).to(stored.dtype))))) {
      fail_on(archive.path(), quote(stored.name),
              " shared its memory at export, and now has values of its own. Write the weights with "
              "save() instead.");
    }
  }
  return record;
}

// The programs are all in one file.
void write_archive(std::span<const NamedProgram> programs, const NamedTensors& values,
                   const ValuesOf& values_of, AtomicFile& file) {
  const Pt2Archive& archive = programs[0].archive;
  archive.zip().file()->wake();
  const ZipArchive& zip = archive.zip();
  const auto require_unchanged = [&] {
    if (!zip.is_unchanged())
      fail_on(archive.path(),
              "it was rewritten after the program was loaded from it. Write the weights with "
              "save() instead.");
  };
  require_unchanged();
  std::vector<Payload> payloads;
  for (const NamedProgram& program : programs)
    std::ranges::move(program.archive.payloads(), std::back_inserter(payloads));
  std::map<std::string, std::vector<const Payload*>> by_record;
  for (const Payload& payload : payloads) {
    if (!payload.stored.blob)
      fail_on(archive.path(),
              "it was exported from the meta device, and has no room for weights. Write them with "
              "save() instead.");
    if (values.contains(payload.stored.name) && payload.stored.numel() > 0)
      by_record[payload.record].push_back(&payload);
  }
  write_zip(file, [&](const AddRecord& add) {
    for (const std::string& name : zip.names()) {
      // Native code has the old weights in it.
      if (name == ".data/serialization_id" || name.starts_with("data/aotinductor/")) continue;
      if (by_record.contains(name)) {
        add(name, bytes_of(new_record(by_record[name], values, values_of, archive)));
      } else {
        const std::string bytes = zip.read(name);
        add(name, std::as_bytes(std::span(bytes)));
      }
    }
  });
  require_unchanged();
}

}  // namespace

std::vector<at::Tensor> read_payloads(const std::vector<const Payload*>& payloads, bool with_values,
                                      const Pt2Archive& archive) {
  using Place = decltype(place_of(Payload()));
  std::map<std::string, std::map<Place, at::Tensor>> by_record;
  for (const Payload* payload : payloads) {
    if (payload->is_pickled || (with_values && !payload->stored.blob)) {
      fail_on(archive.path(), payload->obstacle().sentence(),
              payload->is_state && !payload->is_pickled
                  ? ", with ExportedOptions::load_weights off."
                  : ".");
    }
    by_record[payload->record][place_of(*payload)];
  }
  std::map<std::string, std::pair<StoredTensor, at::Tensor>> shared_records;
  std::vector<std::pair<const StoredTensor*, at::Tensor>> jobs;
  std::vector<at::Tensor> tensors;
  for (const Payload* payload : payloads) {
    const StoredTensor& stored = payload->stored;
    auto& places = by_record[payload->record];
    at::Tensor& tensor = places[place_of(*payload)];
    if (!with_values || stored.numel() == 0) {
      if (!tensor.defined() || stored.numel() == 0)
        tensor = allocate_like(stored, with_values ? at::kCPU : at::kMeta);
    } else if (!tensor.defined() && places.size() == 1) {
      tensor = jobs.emplace_back(&stored, allocate_like(stored, at::kCPU)).second;
    } else if (!tensor.defined()) {
      auto& [whole, bytes] = shared_records[payload->record];
      if (!bytes.defined()) {
        whole = whole_record(stored);
        bytes = jobs.emplace_back(&whole, allocate_like(whole, at::kCPU)).second;
      }
      tensor = view_in_record(stored, bytes);
    }
    tensors.push_back(tensor);
  }
  read_all_into(jobs);
  return tensors;
}

void write_programs(const std::vector<NamedProgram>& programs, bool is_folder,
                    const NamedTensors& values, const ValuesOf& values_of,
                    const std::filesystem::path& path) {
  const NoInterception hidden;
  const at::NoGradGuard no_grad;
  write_files_like(programs, is_folder, path, [&](auto some, AtomicFile& file) {
    write_archive(some, values, values_of, file);
  });
}

void write_files_like(std::span<const NamedProgram> programs, bool is_folder,
                      const std::filesystem::path& path,
                      c10::function_ref<void(std::span<const NamedProgram>, AtomicFile&)> write) {
  std::deque<AtomicFile> files;
  if (!is_folder) write(programs, files.emplace_back(path));
  for (size_t i = 0; is_folder && i < programs.size(); ++i) {
    std::error_code ignored;  // Opening a file in it gives the reason.
    std::filesystem::create_directories(path, ignored);
    write(programs.subspan(i, 1), files.emplace_back(path / programs[i].archive.path().filename()));
  }
  for (AtomicFile& file : files) file.commit();
}

}  // namespace torchrig::detail

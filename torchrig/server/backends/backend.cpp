#include "torchrig/server/backends/backend.h"

#include <ATen/ATen.h>

#include "torchrig/cpu/real_tokens.h"
#include "torchrig/io/formats.h"
#include "torchrig/io/pt2_archive.h"
#include "torchrig/server/backends/index_check.h"

namespace torchrig::detail {

ProgramFile ProgramFile::at(const std::filesystem::path& path, const FileStamp& stamp) {
  if (path.extension() != ".pt2") return {path, stamp, Kind::Script};
  const auto file = std::make_shared<const InputFile>(path);
  if (sniff(*file) != Format::Zip) return {path, stamp};
  const ZipArchive zip(file);
  const bool is_native =
      Pt2Archive::is_in(zip) && Pt2Archive(zip, Pt2Archive::programs_in(zip)[0]).is_native();
  return {path, stamp, is_native ? Kind::Native : Kind::Exported};
}

std::unique_ptr<Backend> Backend::load(const ProgramFile& file, at::Device device,
                                       bool same_in_eval) {
  if (file.kind == ProgramFile::Kind::Script) return load_script_backend(file, device);
  if (file.kind == ProgramFile::Kind::Native) return load_native_backend(file, device);
  return load_exported_backend(file, device, same_in_eval);
}

TensorsByName Backend::call(const BackendCall& call) {
  const c10::InferenceMode inference;
  const IndexCheck indices(device_);
  const RealTokens tokens(call.lengths);
  return run(call);
}

at::Tensor copy_of_storage(const at::Tensor& tensor) {
  if (!tensor.has_storage())
    throw StatusError(Status::Unavailable,
                      "A sequence cannot keep a sparse tensor of the model's. Make that dense.");
  const auto count = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  return tensor.detach().as_strided({count}, {1}, 0).clone();
}

at::Tensor same_view_in(const at::Tensor& copy, const at::Tensor& tensor) {
  return at::empty({0}, copy.options().dtype(tensor.dtype()))
      .set_(copy.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

}  // namespace torchrig::detail

#pragma once

#include <filesystem>

#include <ATen/core/Tensor.h>

struct Images {
  at::Tensor pixels;  ///< float32 [count, 1, height, width], from 0 to 1.
  at::Tensor labels;  ///< int64 [count]
};

struct Split {
  Images train;
  Images test;
};

/// Reads the four MNIST-format files in a folder, gzipped or not. A file is read as rows of 64
/// pixels from 0 to 16 and a label, of which every fifth is held out.
Split read_images(const std::filesystem::path& path);

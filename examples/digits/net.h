#pragma once

#include <torch/nn.h>

/// A small CNN. It is plain LibTorch, and knows nothing of torchrig.
struct DigitNetImpl : torch::nn::Module {
  DigitNetImpl(int64_t height, int64_t width, int64_t classes)
      : conv1(register_module("conv1", torch::nn::Conv2d(convolution(1, 16)))),
        norm1(register_module("norm1", torch::nn::BatchNorm2d(16))),
        conv2(register_module("conv2", torch::nn::Conv2d(convolution(16, 32)))),
        norm2(register_module("norm2", torch::nn::BatchNorm2d(32))),
        hidden(register_module("hidden", torch::nn::Linear(32 * (height / 4) * (width / 4), 128))),
        head(register_module("head", torch::nn::Linear(128, classes))) {}

  torch::Tensor forward(torch::Tensor x) {
    x = torch::max_pool2d(torch::relu(norm1(conv1(x))), 2);
    x = torch::max_pool2d(torch::relu(norm2(conv2(x))), 2);
    return head(torch::relu(hidden(x.flatten(1))));
  }

  static torch::nn::Conv2dOptions convolution(int64_t in, int64_t out) {
    return torch::nn::Conv2dOptions(in, out, 3).padding(1).bias(false);
  }

  torch::nn::Conv2d conv1;
  torch::nn::BatchNorm2d norm1;
  torch::nn::Conv2d conv2;
  torch::nn::BatchNorm2d norm2;
  torch::nn::Linear hidden;
  torch::nn::Linear head;
};
TORCH_MODULE(DigitNet);

#pragma once

#include <torch/nn.h>

// ResNet-18 and ResNet-50 as plain LibTorch modules, with the names of timm and torchvision.

inline torch::nn::Conv2d resnet_convolution(int64_t in, int64_t out, int64_t kernel,
                                            int64_t stride) {
  return torch::nn::Conv2d(
      torch::nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false));
}

struct ResidualBlockImpl : torch::nn::Module {
  ResidualBlockImpl(int64_t in, int64_t width, int64_t stride, bool bottleneck) {
    const int64_t out = bottleneck ? 4 * width : width;
    if (bottleneck) add_stage(in, width, 1, 1);
    add_stage(bottleneck ? width : in, width, 3, stride);
    add_stage(width, out, bottleneck ? 1 : 3, 1);
    if (stride != 1 || in != out) {
      downsample = register_module("downsample",
                                   torch::nn::Sequential(resnet_convolution(in, out, 1, stride),
                                                         torch::nn::BatchNorm2d(out)));
    }
  }

  void add_stage(int64_t in, int64_t out, int64_t kernel, int64_t stride) {
    const std::string number = std::to_string(convolutions.size() + 1);
    convolutions.emplace_back(
        register_module("conv" + number, resnet_convolution(in, out, kernel, stride)));
    norms.emplace_back(register_module("bn" + number, torch::nn::BatchNorm2d(out)));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    torch::Tensor y = x;
    for (size_t i = 0; i < norms.size(); ++i) y = norms[i](convolutions[i](i == 0 ? y : y.relu_()));
    return y.add_(downsample ? downsample->forward(x) : x).relu_();
  }

  std::vector<torch::nn::Conv2d> convolutions;
  std::vector<torch::nn::BatchNorm2d> norms;
  torch::nn::Sequential downsample = nullptr;
};
TORCH_MODULE(ResidualBlock);

/// From images [batch, 3, height, width] to 1,000 logits.
struct ResNetImpl : torch::nn::Module {
  explicit ResNetImpl(int depth) {
    const bool bottleneck = depth == 50;
    int64_t channels = 64;
    for (const int blocks : bottleneck ? std::array{3, 4, 6, 3} : std::array{2, 2, 2, 2}) {
      const int64_t width = int64_t{64} << layers.size();
      torch::nn::Sequential layer;
      for (int i = 0; i < blocks; ++i) {
        layer->push_back(
            ResidualBlock(channels, width, i == 0 && !layers.empty() ? 2 : 1, bottleneck));
        channels = bottleneck ? 4 * width : width;
      }
      layers.emplace_back(register_module("layer" + std::to_string(layers.size() + 1), layer));
    }
    fc = register_module("fc", torch::nn::Linear(channels, 1000));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = torch::max_pool2d(bn1(conv1(x)).relu_(), 3, 2, 1);
    for (auto& layer : layers) x = layer->forward(x);
    return fc(x.mean({2, 3}));
  }

  torch::nn::Conv2d conv1 = register_module("conv1", resnet_convolution(3, 64, 7, 2));
  torch::nn::BatchNorm2d bn1 = register_module("bn1", torch::nn::BatchNorm2d(64));
  std::vector<torch::nn::Sequential> layers;
  torch::nn::Linear fc = nullptr;
};
TORCH_MODULE(ResNet);

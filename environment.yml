# LibTorch and the tools that build and test torchrig. ./dev installs this where it finds no LibTorch.
name: torchrig
channels:
  - conda-forge
dependencies:
  - pytorch-cpu=2.14.1
  - libtorch=2.14.1
  - gxx=15
  - cmake
  - ninja
  - ccache
  - nlohmann_json
  - rapidjson
  - cli11
  - xxhash
  - libhwy
  - libboost-headers
  - zlib
  - libutf8proc
  - pcre2
  - gtest
  - gmock
  - openmpi

package:
  name: torchrig
  version: ${{ env.get("TORCHRIG_VERSION") }}

source:
  path: ..

build:
  number: 0
  script:
    - cmake -S . -B build -G Ninja ${CMAKE_ARGS} -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_PREFIX_PATH="$PREFIX" -DTORCHRIG_BUILD_EXAMPLES=OFF
    - cmake --build build --parallel "$CPU_COUNT" --target install

requirements:
  build:
    - gxx_linux-64 15.*
    - cmake
    - ninja
  host:
    - libtorch ==2.14.1 cpu_*
    - nlohmann_json
    - rapidjson
    - cli11
    - xxhash
    - libhwy
    - libboost-headers
    - zlib
    - libutf8proc
    - pcre2
  run:
    # LibTorch has no stable C++ ABI.
    - libtorch 2.14.*

tests:
  - script:
      - torchrig --version

about:
  summary: Training and serving rigging for LibTorch
  license: Apache-2.0
  license_file: LICENSE

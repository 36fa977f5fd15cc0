# What building against runtime.yml also takes. The compiler is one that nvcc accepts.
channels:
  - conda-forge
dependencies:
  - cmake=4.4.4
  - gmock=1.17.0
  - gxx_linux-64=14
  - ninja=1.13.2
  - nlohmann_json=3.12.0
  - pkg-config
  - xxhash=0.8.3
  - zlib

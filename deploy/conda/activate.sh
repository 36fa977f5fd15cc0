# Usage: source activate.sh PREFIX. Makes CMake use that environment's compiler and libraries.
# shellcheck shell=bash
export PATH=$1/bin:$PATH CMAKE_PREFIX_PATH=$1
export CC=$1/bin/x86_64-conda-linux-gnu-gcc CXX=$1/bin/x86_64-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX

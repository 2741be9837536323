#!/usr/bin/env bash
# Builds decord's library with CUDA, to give YCbCr planes:
# build-decord.sh SOURCE_FOLDER [CMAKE_ARGUMENT]...
set -euo pipefail
cp "$(dirname "$0")/decord_planes.cu" "$1/src/improc/improc.cu"
cd "$1"
shift

# The driver brings libnvcuvid at run time. An empty library of that name is enough to link against.
mkdir -p build
cc -shared -Wl,-soname,libnvcuvid.so.1 -o build/libnvcuvid.so -x c /dev/null

cmake -S . -B build -DCMAKE_BUILD_TYPE=Release -DUSE_CUDA=/usr/local/cuda \
  -DCMAKE_CUDA_ARCHITECTURES="80;90" -DCUDA_NVCUVID_LIBRARY="$PWD/build/libnvcuvid.so" \
  -DCMAKE_SHARED_LINKER_FLAGS=-Wl,--no-as-needed "$@"
cmake --build build --parallel "$(nproc)"

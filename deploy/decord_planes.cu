// Takes the place of decord's colour conversion, which reads every video as limited-range BT.601.
// It writes NVDEC's samples unchanged, as I420 planes, and telecine's pixel kernel converts them.
// The planes fill the first half of decord's RGB buffer. Resizing is not supported.
#include <cuda_runtime.h>

#include <cstdint>

// telecine looks for this symbol, and decodes on the GPU only if it is there.
extern "C" __attribute__((visibility("default"))) void telecine_gives_planes() {}

namespace {

// The textures give samples from 0 to 1.
__device__ uint8_t level(float sample) { return __float2uint_rn(sample * 255.0f); }

// The textures interpolate, so each sample is read at its exact centre.
__global__ void write_planes(cudaTextureObject_t luma, cudaTextureObject_t chroma, uint8_t* planes,
                             int width, int height) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  planes[y * width + x] = level(tex2D<float>(luma, x + 0.5f, y + 0.5f));
  if (x >= width / 2 || y >= height / 2) return;
  const float2 pair = tex2D<float2>(chroma, x + 0.5f, y + 0.5f);
  uint8_t* blue = planes + width * height + y * (width / 2) + x;
  blue[0] = level(pair.x);
  blue[width * height / 4] = level(pair.y);
}

}  // namespace

namespace decord {
namespace cuda {

void ProcessFrame(cudaTextureObject_t chroma, cudaTextureObject_t luma, uint8_t* planes,
                  cudaStream_t stream, uint16_t, uint16_t, int width, int height) {
  const dim3 threads(32, 8), blocks((width + 31) / 32, (height + 7) / 8);
  write_planes<<<blocks, threads, 0, stream>>>(luma, chroma, planes, width, height);
}

}  // namespace cuda
}  // namespace decord

// A stand-in for libcuda and libnvcuvid. Device memory is host memory, and copies are immediate.
// It counts calls, fails where a test asks, and refuses a call made with no current context.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801, UNKNOWN = 999 };
enum { H264 = 4, HEVC = 8, VP9 = 10, AV1 = 11 };
enum { IN_PROGRESS = 1, SUCCESS = 2, CONCEALED = 9 };
enum { PAGE = 4096, MOST_SURFACES = 32 };

static State *state;
static __thread int context_depth;

__attribute__((constructor)) static void map_state(void) {
  int file = open(STATE_PATH, O_RDWR);
  state = mmap(0, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

static long add(long *counter, long amount) { return __sync_add_and_fetch(counter, amount); }

static void hold(long bytes) {
  long now = add(&state->bytes, bytes);
  if (now > state->peak_bytes) state->peak_bytes = now;
}

static int enter(int index, int needs_context) {
  Function *function = &state->functions[index];
  long since = add(&function->calls, 1) - function->fault_at;
  if (needs_context && !context_depth) return INVALID_CONTEXT;
  if (since < 0 || since >= function->fault_count) return 0;
  if (function->fault == CRASHES) raise(SIGKILL);
  if (function->fault == HANGS) {
    add(&state->stalled, 1);
    while (*(volatile long *)&function->fault == HANGS) usleep(1000);
    add(&state->stalled, -1);
  }
  return function->fault == FAILS ? UNKNOWN : 0;
}

#define ENTER_(name, needs_context) \
  for (int error = enter(F_##name, needs_context); error;) return error
#define ENTER(name) ENTER_(name, 1)
#define ENTER_WITHOUT_CONTEXT(name) ENTER_(name, 0)

// Devices and contexts.

int cuInit(unsigned flags) {
  ENTER_WITHOUT_CONTEXT(cuInit);
  return 0;
}

int cuDeviceGet(int *device, int ordinal) { return *device = 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  // The multiprocessors and their threads are an L4's. Otherwise FFmpeg wants an alignment.
  *value = attribute == 16 ? 58 : attribute == 39 ? 1536 : 256;
  return 0;
}

int cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags) { return 0; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
  static long retained;
  ENTER_WITHOUT_CONTEXT(cuDevicePrimaryCtxRetain);
  if (add(&retained, 1) == 1) add(&state->contexts, 1);
  *context = &state;
  return 0;
}

int cuCtxSetCurrent(void *context) {
  if (!context_depth) context_depth = 1;
  return context == &state ? 0 : INVALID_CONTEXT;
}

int cuCtxGetCurrent(void **context) {
  *context = context_depth ? &state : 0;
  return 0;
}

int cuCtxGetDevice(int *device) { return *device = 0; }

int cuCtxPushCurrent_v2(void *context) {
  if (context != &state) return INVALID_CONTEXT;
  context_depth++;
  return 0;
}

int cuCtxPopCurrent_v2(void **context) {
  context_depth--;
  return 0;
}

int cuCtxDestroy_v2(void *context) { abort(); }  // There is only the primary one.

int cuCtxSynchronize(void) {
  ENTER(cuCtxSynchronize);
  return 0;
}

int cuGetErrorName(int error, const char **name) {
  *name = error == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT" : "CUDA_ERROR_UNKNOWN";
  return 0;
}

int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

// Streams.

static void use(void *stream) {
  if (!stream) add(&state->default_stream_uses, 1);
}

int cuStreamCreate(void **stream, unsigned flags) {
  ENTER(cuStreamCreate);
  *stream = malloc(1);
  return flags == 1 ? 0 : INVALID_VALUE;  // Any other stream waits for the default one.
}

int cuStreamSynchronize(void *stream) {
  ENTER(cuStreamSynchronize);
  use(stream);
  return 0;
}

// Memory. An allocation is a file that another process can map, with its handle in the first page.

typedef struct {
  long process, file, size;
  char unused[40];
} Handle;

static Handle *handle_of(char *address) { return (Handle *)(address - PAGE); }

static char *map(int file, long size) {
  return (char *)mmap(0, PAGE + size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) + PAGE;
}

int cuMemAlloc_v2(char **address, size_t size) {
  ENTER(cuMemAlloc_v2);
  int file = memfd_create("device", MFD_CLOEXEC);
  if (ftruncate(file, PAGE + size)) return UNKNOWN;
  *address = map(file, size);
  *handle_of(*address) = (Handle){getpid(), file, size};
  hold(size);
  return 0;
}

int cuMemFree_v2(char *address) {
  ENTER(cuMemFree_v2);
  Handle handle = *handle_of(address);
  munmap(handle_of(address), PAGE + handle.size);
  close(handle.file);
  hold(-handle.size);
  return 0;
}

int cuIpcGetMemHandle(Handle *handle, char *address) {
  ENTER(cuIpcGetMemHandle);
  *handle = *handle_of(address);
  return 0;
}

int cuIpcOpenMemHandle_v2(char **address, Handle handle, unsigned flags) {
  ENTER(cuIpcOpenMemHandle_v2);
  char path[64];
  sprintf(path, "/proc/%ld/fd/%ld", handle.process, handle.file);
  int file = open(path, O_RDWR);
  if (file < 0 || flags != 1) return INVALID_VALUE;
  *address = map(file, handle.size);
  close(file);
  return 0;
}

int cuMemcpyAsync(char *target, char *source, size_t size, void *stream) {
  ENTER(cuMemcpyAsync);
  use(stream);
  memcpy(target, source, size);
  return 0;
}

typedef struct {
  struct {
    size_t x, y;
    int memory_type;
    char *host, *device;
    void *array;
    size_t pitch;
  } source, target;
  size_t width, rows;
} Copy2D;

int cuMemcpy2DAsync_v2(Copy2D *copy, void *stream) {
  ENTER(cuMemcpy2DAsync_v2);
  use(stream);
  if (copy->source.memory_type != 2 || copy->target.memory_type != 2) return INVALID_VALUE;
  if (copy->width > copy->source.pitch || copy->width > copy->target.pitch) return INVALID_VALUE;
  for (size_t row = 0; row < copy->rows; row++)
    memcpy(copy->target.device + row * copy->target.pitch,
           copy->source.device + row * copy->source.pitch, copy->width);
  return 0;
}

// NVDEC. Its surfaces stay blank: true_pixels.c fills the frames that FFmpeg makes of them.

typedef struct {
  int codec, chroma_format;
  unsigned extra_bits, reserved[3];
  unsigned char supported, engines;
  unsigned short formats;
  unsigned most_width, most_height, most_macroblocks;
  unsigned short least_width, least_height;
} Capabilities;

int cuvidGetDecoderCaps(Capabilities *caps) {
  ENTER(cuvidGetDecoderCaps);
  int codec = caps->codec;
  caps->supported = caps->chroma_format == 1 &&
                    (codec == H264 || codec == HEVC || codec == VP9 || (codec == AV1 && state->av1));
  caps->engines = caps->supported ? state->engines : 0;
  caps->formats = 1;
  caps->most_width = caps->most_height = 4096;
  caps->most_macroblocks = 65536;
  caps->least_width = caps->least_height = 48;
  return 0;
}

typedef struct {
  unsigned long width, height, surfaces;
  int codec;
} DecoderSettings;

typedef struct {
  DecoderSettings settings;
  long pitch, bytes;
  char *output;
  int status[MOST_SURFACES], polls[MOST_SURFACES];
} Decoder;

int cuvidCreateDecoder(Decoder **made, DecoderSettings *settings) {
  ENTER(cuvidCreateDecoder);
  if (settings->surfaces > MOST_SURFACES) return INVALID_VALUE;
  Decoder *decoder = *made = calloc(1, sizeof *decoder);
  decoder->settings = *settings;
  decoder->pitch = (settings->width + 255) / 256 * 256;
  long surface = decoder->pitch * (settings->height + 2) * 3 / 2;
  decoder->output = calloc(1, surface);
  hold(decoder->bytes = (settings->surfaces + 1) * surface);
  add(&state->decoders, 1);
  return 0;
}

int cuvidDestroyDecoder(Decoder *decoder) {
  ENTER(cuvidDestroyDecoder);
  hold(-decoder->bytes);
  add(&state->decoders, -1);
  free(decoder->output);
  free(decoder);
  return 0;
}

typedef struct {
  int width, height, surface, fields[3];
  unsigned size;
  char *bitstream;
} Picture;

int cuvidDecodePicture(Decoder *decoder, Picture *picture) {
  ENTER(cuvidDecodePicture);
  int is_damaged = !!memmem(picture->bitstream, picture->size, DAMAGE, strlen(DAMAGE));
  decoder->status[picture->surface] = is_damaged ? CONCEALED : SUCCESS;
  decoder->polls[picture->surface] = 0;
  return 0;
}

// A picture is still in progress when it is first asked about.
int cuvidGetDecodeStatus(Decoder *decoder, int surface, int *status) {
  ENTER(cuvidGetDecodeStatus);
  if (decoder->settings.codec != H264 && decoder->settings.codec != HEVC) return NOT_SUPPORTED;
  if (surface < 0 || surface >= decoder->settings.surfaces) return INVALID_VALUE;
  *status = decoder->polls[surface]++ ? decoder->status[surface] : IN_PROGRESS;
  return 0;
}

typedef struct {
  char before[56];
  void *stream;
} MapSettings;

int cuvidMapVideoFrame64(Decoder *decoder, int surface, char **address, unsigned *pitch,
                         MapSettings *settings) {
  ENTER(cuvidMapVideoFrame64);
  use(settings->stream);
  *address = decoder->output;
  *pitch = decoder->pitch;
  return 0;
}

int cuvidUnmapVideoFrame64(Decoder *decoder, char *address) { return 0; }

// Preloaded between PyAV and libavcodec. NVDEC is given only slices, which no CPU decoder takes.
// So each hardware codec context gets a CPU twin here, which decodes the same packets. When FFmpeg
// returns a hardware frame, the twin's picture with the same timestamp is written into it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The leading fields of FFmpeg 8's public structures.
typedef struct {
  void *class_;
  int log_level, type;
  void *codec;
  int codec_id;
  char between[532];
  void *hw_device_ctx;
} Context;

typedef struct {
  char before[32];
  int size, stream, flags;
} Packet;

typedef struct {
  uint8_t *data[8];
  int pitch[8];
  void *extended_data;
  int width, height, samples, format, type, aspect[2];
  int64_t pts;
} Frame;

enum { DISCARD = 4, MOST_TWINS = 256, KEPT_FRAMES = 20 };

typedef struct {
  Context *hardware, *software;
  Frame *frames[KEPT_FRAMES];
  int count;
} Twin;

static Twin twins[MOST_TWINS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *real(const char *name) {
  static void *library;
  if (!library) library = dlopen(LIBAVCODEC_PATH, RTLD_LAZY);
  return dlsym(library, name);
}

#define INT(name) ((int (*)())real(#name))
#define POINTER(name) ((void *(*)())real(#name))

static Twin *find(Context *hardware) {
  for (Twin *twin = twins; twin < twins + MOST_TWINS; twin++)
    if (twin->hardware == hardware) return twin;
  return 0;
}

static Twin *make_twin(Context *hardware) {
  pthread_mutex_lock(&lock);
  Twin *twin = find(0);
  twin->hardware = hardware;
  pthread_mutex_unlock(&lock);
  void *codec = POINTER(avcodec_find_decoder)(hardware->codec_id);
  void *parameters = POINTER(avcodec_parameters_alloc)();
  twin->software = POINTER(avcodec_alloc_context3)(codec);
  INT(avcodec_parameters_from_context)(parameters, hardware);
  INT(avcodec_parameters_to_context)(twin->software, parameters);
  INT(avcodec_parameters_free)(&parameters);
  INT(av_opt_set)(twin->software, "pixel_format", "yuv420p", 0);
  INT(av_opt_set)(twin->software, "threads", "1", 0);
  INT(avcodec_open2)(twin->software, codec, NULL);
  return twin;
}

static void drop_frames(Twin *twin) {
  for (int index = 0; index < KEPT_FRAMES; index++) INT(av_frame_free)(&twin->frames[index]);
}

static void decode_on_cpu(Twin *twin, Packet *packet) {
  int64_t skip;
  INT(av_opt_get_int)(twin->hardware, "skip_frame", 0, &skip);
  INT(av_opt_set_int)(twin->software, "skip_frame", skip, 0);
  Packet *copy = packet && packet->size ? POINTER(av_packet_clone)(packet) : NULL;
  if (copy) copy->flags &= ~DISCARD;
  INT(avcodec_send_packet)(twin->software, copy);
  INT(av_packet_free)(&copy);
  for (;;) {
    Frame *frame = POINTER(av_frame_alloc)();
    if (INT(avcodec_receive_frame)(twin->software, frame) < 0) {
      INT(av_frame_free)(&frame);
      return;
    }
    Frame **place = &twin->frames[twin->count++ % KEPT_FRAMES];
    INT(av_frame_free)(place);
    *place = frame;
  }
}

static void write_nv12(Frame *target, Frame *source) {
  if (source->width != target->width || source->height != target->height) return;
  for (int y = 0; y < source->height; y++)
    memcpy(target->data[0] + y * target->pitch[0], source->data[0] + y * source->pitch[0],
           source->width);
  for (int y = 0; y < source->height / 2; y++)
    for (int x = 0; x < source->width; x++)
      target->data[1][y * target->pitch[1] + x] =
          source->data[1 + x % 2][y * source->pitch[1] + x / 2];
}

int avcodec_send_packet(Context *context, Packet *packet) {
  if (context->hw_device_ctx) decode_on_cpu(find(context) ?: make_twin(context), packet);
  return INT(avcodec_send_packet)(context, packet);
}

int avcodec_receive_frame(Context *context, Frame *frame) {
  int result = INT(avcodec_receive_frame)(context, frame);
  Twin *twin = result == 0 && context->hw_device_ctx ? find(context) : 0;
  // Oldest first, and each picture once, since a raw stream's frames have no timestamps.
  for (int age = 0; twin && age < KEPT_FRAMES; age++) {
    Frame **place = &twin->frames[(twin->count + age) % KEPT_FRAMES];
    if (*place && (*place)->pts == frame->pts) {
      write_nv12(frame, *place);
      INT(av_frame_free)(place);
      break;
    }
  }
  return result;
}

void avcodec_flush_buffers(Context *context) {
  Twin *twin = context->hw_device_ctx ? find(context) : 0;
  if (twin) {
    INT(avcodec_flush_buffers)(twin->software);
    drop_frames(twin);
  }
  INT(avcodec_flush_buffers)(context);
}

void avcodec_free_context(Context **context) {
  Twin *twin = *context ? find(*context) : 0;
  if (twin) {
    INT(avcodec_free_context)(&twin->software);
    drop_frames(twin);
    twin->hardware = 0;
  }
  INT(avcodec_free_context)(context);
}

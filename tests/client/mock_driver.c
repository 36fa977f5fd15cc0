/* Stands in for the CUDA driver and the HIP runtime, over the device memory of mock_backend.cc.
 * As with a real GPU, touching a device pointer from the host crashes, and CUDA calls fail without
 * a current context. Where a toolkit's header is at hand, the compiler holds these to it. */
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if __has_include(<cuda.h>)
#include <cuda.h>
#else
typedef int CUresult, CUdevice;
typedef void *CUcontext, *CUstream;
typedef unsigned long long CUdeviceptr;
typedef struct {
  char reserved[64];
} CUipcMemHandle;
#endif

/* A device pointer is its host mapping's address with this bit set, which no mapping has. */
static const uintptr_t kDeviceBit = (uintptr_t)1 << 54;
static _Thread_local int pushed_contexts;

static void* OnHost(uintptr_t pointer) { return (void*)(pointer & ~kDeviceBit); }

/* The mapping is never undone; closing only checks that it was given a device pointer. */
static int Open(uintptr_t* pointer, const char* path, unsigned flags) {
  const int file = flags == 1 ? open(path, O_RDWR) : -1;
  if (file < 0) return 1;
  void* data = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *pointer = (uintptr_t)data | kDeviceBit;
  return data == MAP_FAILED;
}

CUresult cuInit(unsigned flags) { return flags != 0; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 7;
  return ordinal == 0 ? 0 : 101;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)&kDeviceBit;
  return device != 7;
}
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return device != 7; }
CUresult cuCtxPushCurrent_v2(CUcontext context) {
  ++pushed_contexts;
  return context != (CUcontext)&kDeviceBit;
}
CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  *context = (CUcontext)&kDeviceBit;
  return pushed_contexts-- != 1;
}
CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* pointer, CUipcMemHandle handle, unsigned flags) {
  uintptr_t opened = 0;
  const int error = pushed_contexts == 0 || Open(&opened, handle.reserved, flags);
  *pointer = opened;
  return error;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) { return !(pointer & kDeviceBit); }
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  memmove(OnHost(to), OnHost(from), size);
  return pushed_contexts == 0;
}
CUresult cuStreamSynchronize(CUstream stream) { return pushed_contexts == 0 || stream != NULL; }

int hipGetDevice(int* ordinal) { return *ordinal = 0; }
int hipSetDevice(int ordinal) { return ordinal == 0 ? 0 : 101; }
int hipIpcOpenMemHandle(uintptr_t* pointer, CUipcMemHandle handle, unsigned flags) {
  return Open(pointer, handle.reserved, flags);
}
int hipIpcCloseMemHandle(uintptr_t pointer) { return !(pointer & kDeviceBit); }
int hipMemcpy(uintptr_t to, uintptr_t from, size_t size, int kind) {
  memmove(OnHost(to), OnHost(from), size);
  return kind != 4;
}
int hipStreamSynchronize(void* stream) { return stream != NULL; }

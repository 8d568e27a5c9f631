// Stands in for NVIDIA's driver, so that Triton's own launchers run without a GPU. Nothing is computed.
#include <stdint.h>
#include <string.h>

// A test may set this. It gets the launch's configuration, the kernel, and the addresses of its parameters.
void (*on_launch)(void *config, uint64_t kernel, void **parameters);

int cuLaunchKernelEx(void *config, uint64_t kernel, void **parameters, void **extra) {
  if (on_launch) on_launch(config, kernel, parameters);
  return 0;
}

// The 16 words of a descriptor get its arguments: the base, the shape, the strides, and then the rest.
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t base, uint64_t *shape, uint64_t *strides,
                           uint32_t *box, uint32_t *steps, int interleave, int swizzle, int promotion, int fill) {
  memset(map, 0, 128);
  map[0] = base;
  memcpy(map + 2, shape, 8 * rank);
  memcpy(map + 7, strides, 8 * (rank - 1));
  memcpy(map + 11, box, 4 * rank);
  map[14] = type | rank << 8 | interleave << 12 | swizzle << 16 | promotion << 20 | fill << 24;
  return 0;
}

int cuModuleGetFunction(uint64_t *kernel, void *module, char *name) {
  static uint64_t count;
  *kernel = __sync_add_and_fetch(&count, 1);
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 97 ? 227 * 1024 : 1024;  // 97 is the most shared memory
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *kernel) {
  *value = attribute == 0 ? 1024 : 0;  // 0 is the most threads
  return 0;
}

int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { return *value = pointer, 0; }
int cuCtxGetCurrent(uint64_t *context) { return *context = 1, 0; }
int cuModuleLoadData(uint64_t *module, void *image) { return *module = 1, 0; }
int cuDriverGetVersion(int *version) { return *version = 13020, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuCtxGetDevice(int *device) { return *device = 0, 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuGetErrorString) SUCCEEDS(cuStreamIsCapturing)

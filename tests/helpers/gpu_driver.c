/* A stand-in for libcuda.so.1. Triton's own launcher runs against it; kernels are loaded, but never executed. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

enum { WARP_SIZE = 10, PROCESSORS = 16, SHARED_PER_PROCESSOR = 81, SHARED_PER_BLOCK = 97 }; /* of a device */
enum { MOST_THREADS = 0 };                                                                  /* of a function */
enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, IN_DEVICE_MEMORY = 2 };                         /* of a pointer */

/* The test reads and sets these. A launch's configuration starts with its grid. */
int shared_bytes = 227 * 1024, modules_loaded;
void (*on_launch)(const unsigned *grid, uintptr_t module, void **parameters);

int cuLaunchKernelEx(const unsigned *configuration, void *function, void **parameters, void **extra) {
    if (on_launch) on_launch(configuration, (uintptr_t)function, parameters);
    return 0;
}

int cuModuleLoadData(uintptr_t *module, const void *image) {
    *module = ++modules_loaded;
    return 0;
}

int cuModuleGetFunction(uintptr_t *function, uintptr_t module, const char *name) {
    *function = module;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case WARP_SIZE: *value = 32; break;
    case PROCESSORS: *value = 132; break;
    case SHARED_PER_PROCESSOR:
    case SHARED_PER_BLOCK: *value = shared_bytes; break;
    default: *value = 1;
    }
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    *value = attribute == MOST_THREADS ? 1024 : 0;
    return 0;
}

/* The host's memory passes for the device's. */
int cuPointerGetAttribute(void *value, int attribute, uint64_t pointer) {
    if (attribute == DEVICE_POINTER) *(uint64_t *)value = pointer;
    if (attribute == MEMORY_TYPE) *(unsigned *)value = IN_DEVICE_MEMORY;
    return 0;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, uint64_t pointer) {
    while (count--) cuPointerGetAttribute(values[count], attributes[count], pointer);
    return 0;
}

#define GIVES(name, type, answer) int name(type *value) { *value = answer; return 0; }
GIVES(cuCtxGetCurrent, uintptr_t, 1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDriverGetVersion, int, 12080)

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)

/* The launcher links against these, and no launch of ours should need them. */
#define UNEXPECTED(name) int name(void) { abort(); }
UNEXPECTED(cuCtxGetLimit)
UNEXPECTED(cuCtxSetCurrent)
UNEXPECTED(cuCtxSetLimit)
UNEXPECTED(cuDevicePrimaryCtxRetain)
UNEXPECTED(cuGetErrorString)
UNEXPECTED(cuStreamIsCapturing)

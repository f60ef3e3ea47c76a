// Stands in for an H100's driver, runtime, cuBLAS and NCCL, so that all of torch's host-side CUDA code runs.
// Memory is the host's, kernels do nothing, and every value that is read back is zero.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

long launches, syncs, collectives, captured_collectives, handles_made_in_capture;
static long handles = 0x1000, captures;
static int capturing, pinned;
static void *captured_stream;
static struct { char *start, *end; } pins[9999];

#define HANDLE (void *)__sync_add_and_fetch(&handles, 16)
#define SUCCEEDS(name) int name() { return 0; }
#define LAUNCHES(name) int name() { launches++; return 0; }
#define COMMUNICATES(name) int name() { collectives++; captured_collectives += capturing; return 0; }
#define CREATES(name) int name(void **out) { *out = HANDLE; return 0; }
#define GIVES(name, value) int name(int *out) { *out = value; return 0; }
#include "functions.h"

SUCCEEDS(unknown_function) SUCCEEDS(cudaSetDevice)
GIVES(cudaGetDeviceCount, 1) GIVES(cudaGetDevice, 0) GIVES(cuDeviceGet, 0) GIVES(cuCtxGetDevice, 0)
GIVES(cudaDriverGetVersion, 13000) GIVES(cudaRuntimeGetVersion, 13000) GIVES(cuDriverGetVersion, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4) GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 4)
GIVES(ncclGetVersion, 23203)

int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .name = "Mock H100", .major = 9, .totalGlobalMem = 80L << 30, .multiProcessorCount = 132, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535}, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120};
  return 0;
}
int cuDeviceGetAttribute(int *out, int attribute) {
  static const int known[256] = {[1] = 1024, [8] = 49152, [10] = 32, [12] = 65536, [13] = 1980000, [16] = 132,
      [36] = 1980000, [37] = 5120, [39] = 2048, [75] = 9, [81] = 233472, [82] = 65536, [97] = 232448};
  *out = attribute == cudaDevAttrComputeCapabilityMinor ? 0 : known[attribute] ?: 1;
  return 0;
}
int cudaDeviceGetAttribute(int *out, int attribute) { return cuDeviceGetAttribute(out, attribute); }
int cuFuncGetAttribute(int *out, int attribute) { *out = attribute == 0 ? 1024 : attribute == 4 ? 32 : 0; return 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .binaryVersion = 90, .ptxVersion = 90, .numRegs = 32};
  return 0;
}

int cudaMalloc(void **out, size_t size) {
  *out = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return 0;
}
int cudaHostAlloc(char **out, size_t size) {
  cudaMalloc((void **)out, size);
  pins[pinned].start = *out, pins[pinned++].end = *out + size;
  return 0;
}
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, char *pointer) {
  memset(out, 0, sizeof *out);
  for (int i = 0; i < pinned; i++)
    if (pins[i].start <= pointer && pointer < pins[i].end) out->type = cudaMemoryTypeHost;
  return 0;
}
int cuPointerGetAttribute(void **out, int attribute, void *pointer) { *out = pointer; return 0; }
int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = 80L << 30; return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind) {
  launches++;
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return 0;
}
int cudaMemcpy(void *to, void *from, size_t size, int kind) { return cudaMemcpyAsync(to, from, size, kind); }

int cudaStreamSynchronize() { syncs++; return capturing ? cudaErrorStreamCaptureUnsupported : 0; }
int cudaDeviceSynchronize() { return cudaStreamSynchronize(); }
int cudaEventSynchronize() { syncs++; return 0; }
int cudaEventElapsedTime(float *out) { *out = 1; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }
int cudaStreamGetPriority(void *stream, int *out) { *out = 0; return 0; }

int cudaStreamBeginCapture(void *stream) { capturing = 1, captured_stream = stream, captures++; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { capturing = 0, *graph = HANDLE; return 0; }
int cudaStreamIsCapturing(void *stream, int *out) { *out = capturing && stream == captured_stream; return 0; }
int cuStreamIsCapturing(void *stream, int *out) { return cudaStreamIsCapturing(stream, out); }
int cudaStreamGetCaptureInfo(void *stream, int *status, long *id, void **graph) {
  if (id) *id = captures;
  if (graph) *graph = (void *)8;
  return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }
int cuCtxGetCurrent(void **out) { *out = (void *)8; return 0; }
int cuCtxGetLimit(size_t *out) { *out = 1 << 20; return 0; }
char *cudaGetErrorString() { return "mock error"; }
char *cudaGetErrorName() { return "mock"; }
int cuGetErrorString(int error, char **out) { *out = "mock"; return 0; }
int cudaGetDriverEntryPointByVersion(char *name, void **out, int version, long flags, int *status) {
  *out = dlsym(RTLD_DEFAULT, name) ?: unknown_function;
  if (status) *status = 0;
  return 0;
}

int cublasCreate_v2(void **out) { handles_made_in_capture += capturing; *out = HANDLE; return 0; }
int cublasLtCreate(void **out) { return cublasCreate_v2(out); }
int cublasGetPointerMode_v2(void *handle, int *out) { *out = 0; return 0; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) { *found = 1; return 0; }
int ncclCommGetAsyncError(void *communicator, int *out) { *out = 0; return 0; }
int ncclGetUniqueId(char *out) { memset(out, 1, 128); return 0; }
int ncclCommCount(void *communicator, int *out) { *out = atoi(getenv("MOCK_RANKS") ?: "2"); return 0; }
int ncclCommUserRank(void *communicator, int *out) { *out = atoi(getenv("RANK")); return 0; }
int ncclCommSplit(void *parent, int colour, int key, void **out) { *out = HANDLE; return 0; }

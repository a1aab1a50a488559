// H100s whose kernels do nothing, for a CUDA build of torch to run against. Preloaded, it stands in for CUDA's
// runtime, its driver, cuBLAS, NCCL and NVML. It refuses what a real one would refuse during the capture of a CUDA graph.
// Its memory cannot be touched from the host, and reads back as zeros.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Under the library's name, without the header's prototype.
#define STUB(name, parameters, ...)           \
  int stub_##name parameters __asm__(#name); \
  int stub_##name parameters { __VA_ARGS__; return 0; }
#define NOTHING(name) STUB(name, (), )
#define HANDLE(name) STUB(name, (void** out), *out = calloc(1, 8))
#define NUMBER(name, value) STUB(name, (int* out), *out = value)
#define OUTSIDE_CAPTURE(name) if (capturing) return fprintf(stderr, "%s during a capture\n", #name), 900

static const size_t kMemory = 80ul << 30, kShared = 232448, kPage = 2 << 20;
static char* const kBase = (char*)0x200000000000;
static size_t taken, used, mapped[1 << 20];
static int capturing, launches;

static int on_device(const void* p) { return (const char*)p >= kBase && (const char*)p < kBase + taken; }

static int current;

static void note(const char* what) { fprintf(stderr, "hollow: %s\n", what); }

static int visible(void) { return (strlen(getenv("CUDA_VISIBLE_DEVICES")) + 1) / 2; }

static void copy(void* to, const void* from, size_t size) {
  if (!on_device(to)) on_device(from) ? memset(to, 0, size) : memcpy(to, from, size);
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    default: return kShared;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* out, int device) {
  *out = (struct cudaDeviceProp){
      .name = "Hollow H100", .major = 9, .totalGlobalMem = kMemory, .warpSize = 32, .multiProcessorCount = 132,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}, .regsPerMultiprocessor = 65536, .regsPerBlock = 65536,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = kShared, .sharedMemPerMultiprocessor = kShared,
      .maxBlocksPerMultiProcessor = 32, .l2CacheSize = 50 << 20};
  return 0;
}

static struct { void* start; size_t size; } blocks[1 << 16];
static int block_count;

cudaError_t cudaMalloc(void** out, size_t size) {
  if (used + size > kMemory) return cudaErrorMemoryAllocation;
  *out = blocks[block_count].start = kBase + taken;
  used += blocks[block_count++].size = size;
  if (size > 100 << 20) note("took 100 MiB");
  taken += (size + 4095) / 4096 * 4096;
  return 0;
}

cudaError_t cudaFree(void* start) {
  for (int i = 0; i < block_count; ++i) used -= blocks[i].start == start ? blocks[i].size : 0;
  return 0;
}

// Virtual memory. A handle is its size, and a mapping is refused unless it is of whole pages that were reserved.
STUB(cuGetProcAddress_v2, (const char* name, void** out), *out = dlsym(RTLD_DEFAULT, name))
STUB(cuMemGetAllocationGranularity, (size_t* out), *out = kPage)
STUB(cuMemAddressReserve, (char** out, size_t size), taken = (taken + kPage - 1) / kPage * kPage; *out = kBase + taken; taken += size)
STUB(cuMemCreate, (size_t* out, size_t size), if (used + size > kMemory) return 2; if (size % kPage) return 1; used += *out = size)
STUB(cuMemMap, (char* start, size_t size, size_t offset, size_t handle),
     if (size != handle || (size_t)start % kPage || !on_device(start + size - 1) || mapped[(start - kBase) / kPage]) return 1;
     mapped[(start - kBase) / kPage] = size)
STUB(cuMemUnmap, (char* start, size_t size),
     if (mapped[(start - kBase) / kPage] != size) return 1; mapped[(start - kBase) / kPage] = 0; used -= size)
NOTHING(cuMemRelease) NOTHING(cuMemSetAccess)

STUB(cudaMemGetInfo, (size_t* free, size_t* total), *total = kMemory; *free = kMemory - used - (500 << 20))
STUB(cudaHostAlloc, (void** out, size_t size), *out = aligned_alloc(4096, (size + 4095) / 4096 * 4096))
STUB(cudaMemcpy, (void* to, void* from, size_t size), OUTSIDE_CAPTURE(cudaMemcpy); copy(to, from, size))
STUB(cudaMemcpyAsync, (void* to, void* from, size_t size), copy(to, from, size))
STUB(cudaPointerGetAttributes, (struct cudaPointerAttributes* out, void* p), *out = (struct cudaPointerAttributes){.type = 2 * on_device(p)})
STUB(cudaDeviceGetAttribute, (int* out, int which), *out = attribute(which))
STUB(cudaDeviceGetStreamPriorityRange, (int* least, int* most), *least = 0; *most = -3)
STUB(cudaEventElapsedTime, (float* out), *out = 1)
STUB(cudaFuncGetAttributes, (struct cudaFuncAttributes* out), *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90})
STUB(cudaStreamSynchronize, (), OUTSIDE_CAPTURE(cudaStreamSynchronize))
STUB(cudaDeviceSynchronize, (), OUTSIDE_CAPTURE(cudaDeviceSynchronize))
STUB(cudaEventSynchronize, (), OUTSIDE_CAPTURE(cudaEventSynchronize))
STUB(cudaEventQuery, (), OUTSIDE_CAPTURE(cudaEventQuery))
STUB(cudaStreamBeginCapture, (), capturing = 1; launches = 0)
STUB(cudaStreamEndCapture, (void* stream, void** graph), capturing = 0; *graph = calloc(1, 8);
     fprintf(stderr, "hollow: captured %d launches\n", launches))
STUB(cudaStreamIsCapturing, (void* stream, int* status), *status = capturing)
STUB(cudaStreamGetCaptureInfo, (void* stream, int* status, uint64_t* id), *status = capturing; if (id) *id = 1)
STUB(cudaGraphGetNodes, (void* graph, void* nodes, size_t* count), *count = launches)
STUB(cudaGraphLaunch, (), note("replayed"))
STUB(cudaSetDevice, (int device), current = device)
NUMBER(cudaGetDeviceCount, visible()) NUMBER(cudaGetDevice, current) NUMBER(cudaDriverGetVersion, 13000)
NUMBER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
HANDLE(cudaEventCreate) HANDLE(cudaEventCreateWithFlags) HANDLE(cudaStreamCreateWithPriority) HANDLE(__cudaGetKernel)
HANDLE(cudaGraphInstantiateWithFlags)
NOTHING(cudaGetLastError) NOTHING(cudaPeekAtLastError) NOTHING(cudaFreeHost)
NOTHING(cudaMemsetAsync) NOTHING(cudaEventRecord) NOTHING(cudaEventRecordWithFlags) NOTHING(cudaEventDestroy)
NOTHING(cudaStreamWaitEvent) NOTHING(cudaGraphDestroy) NOTHING(cudaGraphExecDestroy) NOTHING(cudaFuncSetAttribute)
NOTHING(cudaThreadExchangeStreamCaptureMode) NOTHING(cudaLaunchKernel) NOTHING(cudaLaunchKernelExC)
NOTHING(__cudaLaunchKernel) NOTHING(__cudaPushCallConfiguration) NOTHING(__cudaPopCallConfiguration)

STUB(cuModuleLoad, (void** out, const char* path), OUTSIDE_CAPTURE(cuModuleLoad); if (access(path, R_OK)) return 301; *out = calloc(1, 8))
STUB(cuLaunchKernel, (void* kernel, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared),
     ++launches; if (!x || !y || !z || y > 65535 || z > 65535 || shared > kShared) return 1)
STUB(cuPointerGetAttribute, (void** out, int which, void* p), if (!on_device(p)) return 1; *out = p)
STUB(cuDeviceGetAttribute, (int* out, int which), *out = attribute(which))
STUB(cuFuncGetAttribute, (int* out, int which), *out = which ? 0 : 1024)
STUB(cuDevicePrimaryCtxGetState, (int device, unsigned* flags, int* active), *active = 1)
STUB(cuGetErrorString, (int error, const char** out), *out = "the hollow driver refuses")
HANDLE(cuCtxGetCurrent) HANDLE(cuModuleLoadData) HANDLE(cuModuleGetFunction)
NUMBER(cuDeviceGet, 0)
NOTHING(cuFuncSetAttribute) NOTHING(cuFuncSetCacheConfig) NOTHING(cuLaunchKernelEx) NOTHING(cuModuleUnload)
NOTHING(cuCtxSetCurrent) NOTHING(cuCtxGetLimit) NOTHING(cuCtxSetLimit) NOTHING(cuDevicePrimaryCtxRetain)

HANDLE(cublasCreate_v2) HANDLE(cublasLtCreate)
NOTHING(cublasSetStream_v2) NOTHING(cublasSetWorkspace_v2) NOTHING(cublasSetMathMode) NOTHING(cublasSgemm_v2)
NOTHING(cublasGemmEx)

STUB(ncclAllGather, (), if (capturing) note("gathered in a capture"))
STUB(ncclCommGetAsyncError, (void* communicator, int* error), *error = 0)
HANDLE(ncclCommInitRankConfig)
NOTHING(ncclGetUniqueId) NOTHING(ncclSend) NOTHING(ncclRecv) NOTHING(ncclGroupStart) NOTHING(ncclGroupEnd)

NOTHING(nvmlInit) NOTHING(nvmlInitWithFlags) NOTHING(nvmlDeviceGetUtilizationRates)
NUMBER(nvmlDeviceGetCount_v2, 4)
STUB(nvmlDeviceGetHandleByIndex_v2, (int index, void** out), *out = calloc(1, 8))
STUB(nvmlDeviceGetHandleByUUID, (char* uuid, void** out), *out = calloc(1, 8))
STUB(nvmlDeviceGetUUID, (void* device, char* out), strcpy(out, "GPU-0"))
STUB(nvmlDeviceGetName, (void* device, char* out), strcpy(out, "Hollow H100"))
STUB(nvmlDeviceGetCudaComputeCapability, (void* device, int* major, int* minor), *major = 9; *minor = 0)
STUB(nvmlDeviceGetMemoryInfo, (void* device, size_t* out), out[0] = kMemory; out[1] = kMemory - used; out[2] = used)
STUB(nvmlDeviceGetComputeRunningProcesses_v3, (void* device, int* count), *count = 0)

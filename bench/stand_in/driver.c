// A CUDA device on which nothing is computed. Loaded before torch, it takes the place of the driver, the runtime and
// cuBLAS. Its memory is address space that is never touched, and whatever the host reads from it is zero.
// Every function that is not here succeeds and does nothing: __init__.py writes those.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// A replay is one launch, and as many kernels as its graph holds.
long counted_launches, counted_kernels, counted_waits;

struct CUgraph_st {
    long kernels;
};
static cudaGraph_t recording;
static cudaStream_t recorded_stream;
static unsigned long long recordings;

int stand_in_launch(void) {
    if (recording) {
        recording->kernels++;
    } else {
        counted_launches++;
        counted_kernels++;
    }
    return 0;
}

int stand_in_wait(void) {
    counted_waits++;
    return recording ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

// The card

enum { PROCESSORS = 132, THREADS = 1024, REGISTERS = 1 << 16, CONTEXT_BYTES = 600 << 20 };
static int capability(void) { return atoi(getenv("STAND_IN_CAPABILITY")); }
static size_t memory_bytes(void) { return atof(getenv("STAND_IN_GB")) * 1e9; }
static int shared_bytes(void) {
    return (capability() == 90 ? 227 : capability() == 80 ? 163 : capability() > 80 ? 99 : 64) << 10;
}

static int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
        case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
        case cudaDevAttrMultiProcessorCount: return PROCESSORS;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_bytes();
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2 * THREADS;
        case cudaDevAttrMaxGridDimX: return 0x7fffffff;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 0xffff;
        default: return THREADS;
    }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* card, int device) {
    *card = (struct cudaDeviceProp){
        .name = "stand-in",
        .major = capability() / 10,
        .minor = capability() % 10,
        .totalGlobalMem = memory_bytes(),
        .l2CacheSize = 40 << 20,
        .multiProcessorCount = PROCESSORS,
        .maxBlocksPerMultiProcessor = 16,
        .warpSize = 32,
        .maxThreadsPerBlock = THREADS,
        .maxThreadsPerMultiProcessor = 2 * THREADS,
        .maxThreadsDim = {THREADS, THREADS, 64},
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = shared_bytes(),
        .sharedMemPerMultiprocessor = shared_bytes(),
    };
    return cudaSuccess;
}

// Questions with one answer, which goes into the argument that is named `out`.
#define ANSWER(name, value, ...) ANSWER_TYPE name(__VA_ARGS__) { return *out = (value), 0; }
#define HANDLE ((void*)64)

#define ANSWER_TYPE cudaError_t
ANSWER(cudaGetDeviceCount, 1, int* out)
ANSWER(cudaGetDevice, 0, int* out)
ANSWER(cudaDriverGetVersion, CUDART_VERSION, int* out)
ANSWER(cudaRuntimeGetVersion, CUDART_VERSION, int* out)
ANSWER(cudaDeviceGetAttribute, attribute(which), int* out, enum cudaDeviceAttr which, int device)
ANSWER(cudaDeviceGetStreamPriorityRange, (*greatest = -3, 0), int* out, int* greatest)
ANSWER(cudaStreamCreateWithPriority, malloc(1), cudaStream_t* out, unsigned flags, int priority)
ANSWER(cudaEventCreateWithFlags, HANDLE, cudaEvent_t* out, unsigned flags)
ANSWER(cudaEventElapsedTime, 50, float* out, cudaEvent_t start, cudaEvent_t end)
ANSWER(cudaPointerGetAttributes, (struct cudaPointerAttributes){0}, struct cudaPointerAttributes* out, const void* at)
ANSWER(cudaHostAlloc, aligned_alloc(4096, (bytes | 4095) + 1), void** out, size_t bytes, unsigned flags)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2, int* out, const void* f, int n, size_t s, unsigned g)

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* out, const void* kernel) {
    int built_for = capability() == 89 ? 86 : capability();
    *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = THREADS};
    out->ptxVersion = out->binaryVersion = built_for;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* status) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

#undef ANSWER_TYPE
#define ANSWER_TYPE CUresult
ANSWER(cuDeviceGet, 0, CUdevice* out, int number)
ANSWER(cuDeviceGetAttribute, attribute(which), int* out, CUdevice_attribute which, CUdevice device)
ANSWER(cuDevicePrimaryCtxGetState, 1, CUdevice device, unsigned* flags, int* out)
ANSWER(cuCtxGetCurrent, HANDLE, CUcontext* out)
ANSWER(cuCtxGetDevice, 0, CUdevice* out)
ANSWER(cuModuleLoad, HANDLE, CUmodule* out, const char* path)
ANSWER(cuModuleLoadData, HANDLE, CUmodule* out, const void* image)
ANSWER(cuModuleGetFunction, HANDLE, CUfunction* out, CUmodule module, const char* name)
ANSWER(cuGetErrorString, "the stand-in failed", CUresult error, const char** out)

CUresult cuFuncGetAttribute(int* out, CUfunction_attribute which, CUfunction kernel) {
    *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? THREADS : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute which, CUdeviceptr at) {
    *(CUdeviceptr*)out = at;
    return CUDA_SUCCESS;
}

int cublasCreate_v2(void** out) { return *out = malloc(1), 0; }
int cublasLtCreate(void** out) { return *out = malloc(1), 0; }
int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* algorithms, int* found) {
    return *found = 1, 0;
}

// Memory. The page before each allocation holds its size.

enum { PAGE = 4096 };
static size_t taken = CONTEXT_BYTES;
static __thread cudaError_t last_error;

cudaError_t cudaMalloc(void** out, size_t bytes) {
    if (taken + bytes > memory_bytes()) return last_error = cudaErrorMemoryAllocation;
    size_t* page = mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    taken += *page = bytes;
    *out = (char*)page + PAGE;
    return cudaSuccess;
}

cudaError_t cudaFree(void* at) {
    if (!at) return cudaSuccess;
    size_t* page = (size_t*)((char*)at - PAGE);
    taken -= *page;
    munmap(page, PAGE + *page);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
    *total = memory_bytes();
    *unused = *total - taken;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
    if (recording && kind != cudaMemcpyDeviceToDevice) return cudaErrorStreamCaptureUnsupported;  // it would go stale
    return stand_in_launch();
}

// Graphs

static enum cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
    return recording && stream == recorded_stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    recording = calloc(1, sizeof *recording);
    recorded_stream = stream;
    recordings++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
    *out = recording;
    recording = NULL;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
    *status = capture_status(stream);
    if (id) *id = recordings;
    if (graph) *graph = recording;
    if (count) *count = 0;
    return cudaSuccess;
}

// Work that strays to another stream would be missing from the graph.
static cudaError_t only_on_the_recorded(cudaStream_t stream) {
    return recording && stream != recorded_stream ? cudaErrorStreamCaptureImplicit : cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return only_on_the_recorded(stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return only_on_the_recorded(stream);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    counted_launches++;
    counted_kernels += ((cudaGraph_t)graph)->kernels;
    return cudaSuccess;
}

#undef ANSWER_TYPE
#define ANSWER_TYPE cudaError_t
ANSWER(cudaStreamIsCapturing, capture_status(stream), cudaStream_t stream, enum cudaStreamCaptureStatus* out)
ANSWER(cudaGraphGetNodes, graph->kernels, cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* out)
ANSWER(cudaGraphInstantiateWithFlags, (cudaGraphExec_t)graph, cudaGraphExec_t* out, cudaGraph_t graph,
       unsigned long long flags)

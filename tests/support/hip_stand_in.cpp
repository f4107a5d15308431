// Stands in for ROCm's runtime and compiler: a GPU with two multiprocessors, which runs the real kernels.hip on the CPU.
// STAND_IN_FAULT names a defect. The matrix kernel is this file's own, since a CPU has no matrix unit.

#include <cstdlib>
#include <cstring>
#include <string>
#include <unistd.h>

#define __global__
#define __device__
static struct { unsigned x; } blockIdx, threadIdx, gridDim;
static bool has(const char *fault) { return getenv("STAND_IN_FAULT") && !strcmp(getenv("STAND_IN_FAULT"), fault); }
static unsigned __smid() { return has("idle unit") ? 0 : blockIdx.x % 2; }
template <class T> void atomicAdd(T *at, T value) { *at += value; }
template <class T> void atomicOr(T *at, T value) { *at |= value; }
template <class T> void atomicMin(T *at, T value) { if (value < *at) *at = value; }

#include "kernels.hip"

static void matrix(u32 *places, float *results, const _Float16 *factors, u64 repeats) {
    places[blockIdx.x] = __smid();
    float sum = has("all matrices") || (has("one matrix") && thread() == 300);
    for (int k = 0; k < 16; k++)
        sum += (float)factors[threadIdx.x / 16 * 16 + k] * (float)factors[256 + threadIdx.x % 16 * 16 + k];
    for (int k = 0; k < 512 && has("inexact below zero"); k++)
        if (factors[k] < 0) sum += 0.001f;
    for (int tile = 0; tile < 8; tile++)
        results[(blockIdx.x * 8 + tile) * 256 + threadIdx.x] = sum * repeats;
}

extern "C" {
int hiprtcCreateProgram(...) { return 0; }
int hiprtcCompileProgram(...) { return has("compiler aborts") ? abort(), 1 : 0; }
int hiprtcGetCodeSize(void *, size_t *size) { return *size = 1, 0; }
int hiprtcGetCode(...) { return 0; }

const char *hipGetErrorName(int status) { return status == 214 ? "hipErrorECCNotCorrectable" : "hipErrorNoDevice"; }
int hipSetDevice(int) { return has("no device") ? 100 : 0; }
int hipDeviceGetAttribute(int *value, int, int) { return *value = 2, 0; }
int hipModuleLoadData(...) { return 0; }
int hipModuleUnload(...) { return 0; }
int hipModuleGetFunction(std::string **function, void *, const char *name) { return *function = new std::string(name), 0; }
int hipMemGetInfo(size_t *free, size_t *total) { return *free = *total = 128 << 20, 0; }
int hipMalloc(void **at, size_t size) { return size > 32 << 20 ? 2 : (*at = malloc(size), 0); }
int hipFree(void *at) { return free(at), 0; }
int hipMemcpyHtoD(void *to, void *from, size_t size) { return memcpy(to, from, size), 0; }
int hipMemcpyDtoH(void *to, void *from, size_t size) { return memcpy(to, from, size), 0; }

int hipDeviceSynchronize() {
    if (has("hang")) pause();
    if (has("abort")) abort();  // as ROCr does when a kernel faults
    if (has("crash")) _exit(1);
    return has("ECC") ? 214 : 0;
}

int hipModuleLaunchKernel(std::string *name, u32 blocks, u32, u32, u32 threads, u32, u32, u32, void *, u64 **in, void *) {
    if (has("no work")) return 0;
    for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            if (*name == "fill") fill(*in[0], *in[1], *in[2], *in[3], nullptr);
            else if (*name == "verify") verify(*in[0], *in[1], *in[2], *in[3], (u64 *)*in[4]);
            else if (*name == "matrix") matrix((u32 *)*in[0], (float *)*in[1], (_Float16 *)*in[2], *in[3]);
            else arithmetic((u32 *)*in[0], (Pair *)*in[1], *in[2], *in[3], *in[4], *in[5]);
    if (*name == "arithmetic" && has("float32")) ((Pair *)*in[1])[300].low ^= 1ull << 32;
    return 0;
}
}

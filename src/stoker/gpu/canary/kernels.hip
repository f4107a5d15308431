// The canary's kernels, for blocks of 256 threads. kernels.ptx holds the same in PTX, and expected.py their results.

typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(16) Pair { u64 low, high; };
#define KERNEL extern "C" __global__ void

static __device__ u64 thread() { return blockIdx.x * 256ull + threadIdx.x; }

// Which multiprocessor this is. Many releases of HIP have no gfx12 form of __smid(). There, bits 10 to 13 of HW_ID1
// number the work-group processor and bit 16 the shader array, and a message gives the shader engine.
static __device__ u32 unit() {
#if defined(__gfx1200__) || defined(__gfx1201__)
    u32 id, engine;
    asm volatile("s_getreg_b32 %0, hwreg(HW_REG_HW_ID1)" : "=s"(id));
    asm volatile("s_sendmsg_rtn_b32 %0, sendmsg(MSG_RTN_GET_SE_AID_ID)\n s_wait_kmcnt 0" : "=s"(engine));
    return (engine & 15) << 5 | (id >> 16 & 1) << 4 | (id >> 10 & 15);
#else
    return __smid();
#endif
}

static __device__ Pair pattern(u64 at, u64 seed, u64 mask) {
    u64 low = at * 0x9E3779B97F4A7C15 + seed;
    low ^= low >> 32;
    return {low ^ mask, low * 0xD6E8FEB86659FD93 ^ mask};
}

KERNEL fill(u64 start, u64 size, u64 seed, u64 mask, u64 *) {
    for (u64 at = start + 16 * thread(); at < start + size; at += 4096ull * gridDim.x)
        *(Pair *)at = pattern(at, seed, mask);
}

// Adds to the tally: the bytes read, the wrong places, the lowest of those, and the bits that were wrong.
KERNEL verify(u64 start, u64 size, u64 seed, u64 mask, u64 *tally) {
    u64 seen = 0;
    for (u64 at = start + 16 * thread(); at < start + size; at += 4096ull * gridDim.x, seen += 16) {
        Pair got = *(Pair *)at, right = pattern(at, seed, mask);
        if (u64 bits = (got.low ^ right.low) | (got.high ^ right.high)) {
            atomicAdd(tally + 1, 1ull);
            atomicMin(tally + 2, at);
            atomicOr(tally + 3, bits);
        }
    }
    atomicAdd(tally, seen);
}

static __device__ float one_and(u32 fraction) { return __builtin_bit_cast(float, fraction | 0x3F800000); }
static __device__ double one_and(u64 fraction) { return __builtin_bit_cast(double, fraction | 0x3FF0000000000000); }

// Each thread sums `repeats` runs of one chain. `zero` keeps the compiler from seeing that the runs are alike.
KERNEL arithmetic(u32 *places, Pair *results, u64 seed, u64 rounds, u64 repeats, u64 zero) {
    places[blockIdx.x] = unit();
    u32 integers = 0, singles = 0;
    u64 doubles = 0;
    for (u32 repeat = 0; repeat < repeats; repeat++) {
        u32 x = seed + threadIdx.x % 64 + zero * repeat, y = 0, narrow = 0;
        u64 wide = 0;
        for (u32 round = 0; round < rounds; round++) {
            x = x * 1664525 + 1013904223;
            x ^= x >> 15;
            y = y * 5 + (u32)((u64)x * 0x9E3779B1 >> 32);
            float f = __builtin_fmaf(one_and(x >> 9), one_and(narrow & 0x7FFFFF), one_and(y >> 9));
            narrow = narrow * 5 + __builtin_bit_cast(u32, f);
            u64 xy = (u64)x << 32 | y, yx = (u64)y << 32 | x;
            double d = __builtin_fma(one_and(xy >> 12), one_and(wide & 0xFFFFFFFFFFFFF), one_and(yx >> 12));
            wide = wide * 5 + __builtin_bit_cast(u64, d);
        }
        integers += x ^ y;
        singles += narrow;
        doubles += wide;
    }
    results[thread()] = {(u64)singles << 32 | integers, doubles};
}

// Each family spreads a 16 x 16 product over a wave in its own way. A lane holds INS entries of a row and of a column,
// from FIRST on, and OUTS entries of a column of the result, in the rows ROW. `group` is the lane's number over 16.
#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
enum { WAVE = 64, INS = 4, OUTS = 4 };
#define FIRST (4 * group)
#define ROW (4 * group + i)
#define PRODUCT(a, b, d) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, d, 0, 0, 0)
#elif defined(__GFX11__)
enum { WAVE = 32, INS = 16, OUTS = 8 };
#define FIRST 0
#define ROW (2 * i + group)
#define PRODUCT __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#elif defined(__gfx1200__) || defined(__gfx1201__)
enum { WAVE = 32, INS = 8, OUTS = 8 };
#define FIRST (8 * group)
#define ROW (8 * group + i)
#define PRODUCT __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#endif

#ifdef PRODUCT
typedef _Float16 Halves __attribute__((ext_vector_type(INS)));
typedef float Singles __attribute__((ext_vector_type(OUTS)));

// A block adds up `repeats` products of two 16 x 16 matrices on the matrix units, 8 times over.
KERNEL matrix(u32 *places, float *results, const _Float16 *factors, u64 repeats) {
    places[blockIdx.x] = unit();
    u32 line = threadIdx.x % 16, group = threadIdx.x % WAVE / 16;
    Halves a, b;
    for (int i = 0; i < INS; i++) {
        a[i] = factors[16 * line + FIRST + i];
        b[i] = factors[256 + 16 * line + FIRST + i];
    }
    for (u32 tile = threadIdx.x / WAVE; tile < 8; tile += 256 / WAVE) {
        Singles d = 0;
        for (u32 repeat = 0; repeat < repeats; repeat++)
            d = PRODUCT(a, b, d);
        for (int i = 0; i < OUTS; i++)
            results[(blockIdx.x * 8 + tile) * 256 + 16 * ROW + line] = d[i];
    }
}
#endif

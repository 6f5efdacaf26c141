// Just enough of CUDA for a C++ compiler to build the kernels and run them one lane at a time.
//
// A lane runs until it meets a shuffle whose values are not known yet, leaves its own, and is dropped. When all 32
// have, the warp starts again from the top and gets one shuffle further. That suits kernels whose writes before
// their last shuffle can be repeated.

#include <cmath>
#include <cstring>

using std::isinf;

#define __device__ static
#define __global__

struct Coordinate {
    unsigned x;
};
static thread_local Coordinate blockIdx, blockDim, threadIdx;

constexpr int MOST_SHUFFLES = 64;
static thread_local double offered[MOST_SHUFFLES][32];
static thread_local int shuffles_known, shuffles_met;
static thread_local void* waiting[5];

__attribute__((noinline)) static double __shfl_xor_sync(unsigned, double value, int flipped) {
    int lane = threadIdx.x % 32;
    if (shuffles_met < shuffles_known) return offered[shuffles_met++][lane ^ flipped];
    offered[shuffles_met][lane] = value;
    __builtin_longjmp(waiting, 1);
}

template <typename To, typename From>
static To same_bits(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

static double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
static long long __double_as_longlong(double value) { return same_bits<long long>(value); }
static double __dadd_rn(double left, double right) { return left + right; }
static double __dmul_rn(double left, double right) { return left * right; }
static double __ddiv_rn(double left, double right) { return left / right; }
static double __dsqrt_rn(double value) { return std::sqrt(value); }

template <typename Call>
__attribute__((noinline)) static bool lane_finishes(Call call) {
    shuffles_met = 0;
    if (__builtin_setjmp(waiting)) return false;
    call();
    return true;
}

// Return false if some lanes of a warp left while others waited for them, which would hang a GPU.
template <typename Call>
static bool run_grid(unsigned blocks, unsigned threads, Call call) {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (unsigned first = 0; first < threads; first += 32)
            for (shuffles_known = 0;; shuffles_known++) {
                int finished = 0;
                for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++) finished += lane_finishes(call);
                if (finished == 32) break;
                if (finished || shuffles_known + 1 == MOST_SHUFFLES) return false;
            }
    return true;
}

// CUDA's intrinsics, and the instructions that `common.cuh` writes in PTX, as NVIDIA's manuals describe them.

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>

#include "threads.h"

using std::isinf, std::max, std::min;

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct int2 {
    int x, y;
};

template <typename To, typename From>
static To same_bits(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

static double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
static int __double2hiint(double value) { return same_bits<long long>(value) >> 32; }
static double __hiloint2double(unsigned high, unsigned low) { return same_bits<double>(1ULL * high << 32 | low); }
static int __float_as_int(float value) { return same_bits<int>(value); }
static float __int_as_float(int bits) { return same_bits<float>(bits); }
static float __double2float_ru(double value) { return (float)value < value ? std::nextafterf(value, INFINITY) : value; }
static double __dadd_rn(double left, double right) { return left + right; }
static double __dmul_rn(double left, double right) { return left * right; }
static double __ddiv_rn(double left, double right) { return left / right; }
static double __dsqrt_rn(double value) { return std::sqrt(value); }
static double widened(float value) { return value; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static int atomicAdd(int* total, int step) { return (*total += step) - step; }

template <typename Term>
static unsigned over_bytes(unsigned left, unsigned right, Term term) {
    unsigned sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += term(int(left >> shift & 255), int(right >> shift & 255), shift);
    return sum;
}

static unsigned __vsetne4(unsigned left, unsigned right) {
    return over_bytes(left, right, [](int one, int other, int shift) { return unsigned(one != other) << shift; });
}
static unsigned __vabsdiffu4(unsigned left, unsigned right) {
    return over_bytes(left, right, [](int one, int other, int shift) { return 1u * std::abs(one - other) << shift; });
}
static unsigned __dp4a(unsigned left, unsigned right, unsigned sum) {
    return sum + over_bytes(left, right, [](int one, int other, int) { return one * other; });
}
static unsigned add_byte_gaps(unsigned left, unsigned right, unsigned sum) {
    return __dp4a(__vabsdiffu4(left, right), 0x01010101, sum);
}

template <typename Value>
static Value __shfl_sync(unsigned mask, Value value, int lane) {
    return exchange(mask, value)[lane];
}
template <typename Value>
static Value __shfl_xor_sync(unsigned mask, Value value, int flipped) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ flipped);
}
static void __syncwarp(unsigned mask) { exchange(mask, true); }
static unsigned __reduce_add_sync(unsigned mask, unsigned value) {
    const unsigned* values = exchange(mask, value);
    unsigned sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += values[lane];
    return sum;
}
static bool __any_sync(unsigned mask, bool vote) { return __reduce_add_sync(mask, vote); }

// A copy spoils its target at once, and lands only when it is waited for.
struct Copy {
    uint4* to;
    const uint4* from;
};
static std::deque<Copy> copies[1024];

static void start_copy(uint4* to, const uint4* from) {
    std::memset(to, 0x5A, sizeof *to);
    copies[threadIdx.x].push_back({to, from});
}
static void close_batch_of_copies() { copies[threadIdx.x].push_back({}); }

template <int left_open>
static void await_batches_of_copies() {
    auto& queue = copies[threadIdx.x];
    int open = std::count_if(queue.begin(), queue.end(), [](Copy copy) { return !copy.to; });
    for (; open > left_open; queue.pop_front())
        if (queue.front().to) *queue.front().to = *queue.front().from;
        else open--;
}

// Subnormal halves do not occur in codes.
static float from_half(unsigned bits) {
    return bits & 0x7fff ? same_bits<float>((bits & 0x8000) << 16 | (((bits & 0x7fff) << 13) + ((127 - 15) << 23))) : 0;
}

// Float sums err as far down as those of tensor cores could, which makes scores as high as they could be.
template <int code, typename Sum>
static void add_products(Sum (&sums)[4], uint4 left, unsigned right, unsigned next) {
    const auto* words = exchange(~0u, std::array<unsigned, 6>{left.x, left.y, left.z, left.w, right, next});
    int lane = threadIdx.x % 32;
    for (int cell = 0; cell < 4; cell++) {
        double sum = sums[cell], size = std::abs(sum);
        for (int word = 0; word < 8; word++) {
            unsigned ours = words[lane / 4 * 4 + word % 4][cell / 2 + word / 4 * 2];
            unsigned theirs = words[(lane % 4 * 2 + cell % 2) * 4 + word % 4][4 + word / 4];
            if (code) sum += code == 1 ? __dp4a(ours, theirs, 0) : __popc(ours & theirs);
            else
                for (int shift : {0, 16}) {
                    double product = from_half(ours >> shift) * from_half(theirs >> shift);
                    sum += product, size += std::abs(product);
                }
        }
        sums[cell] = code ? sum : sum - 24 * 0x1p-23 * size;
    }
}

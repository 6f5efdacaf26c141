// What every kernel shares. `launch.py` puts this file first, and sets the macros that specialise a kernel.
// Every integer argument is a long long and every real one a double, which is how CuPy passes Python numbers.

typedef long long i64;
typedef unsigned char u8;

// Enumerators, unlike constants, draw no warning in a kernel that has no use for them.
enum { LANES = 32 };
enum : unsigned { WHOLE_WARP = 0xffffffffu };

extern __shared__ uint4 shared_memory[];

#define INLINE __device__ __forceinline__

INLINE i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// ---- Codes ----
// HALVES, BYTES and BITS are compared by their dot products, and BYTE_GAPS by their differences.
enum Code { HALVES, BYTES, BITS, BYTE_GAPS };

// Codes lie in memory as tensor cores take them. A strip is 64 rows, and a step is 32 bytes of each. One step of
// a strip is 4 fragments of 16 rows, in which lane 4 g + t holds words 2 t and 2 t + 1 of rows g and g + 8.
enum { STRIP = 64, FRAGMENTS = 4, STEP_WORDS = 8 };

// ---- Keys ----
// A key is an int that rises with a lower bound on a distance. Slots are dealt into groups of 2^member_bits,
// and a key's low bits say which member it stands for. A scan leaves each group's two lowest keys.
enum { NO_KEY = 0x7fffffff };

struct alignas(8) LowestTwo {
    int first, second;
};

INLINE int key_of(int bound, int member, int member_mask) { return (bound & ~member_mask) | member; }

INLINE void admit(LowestTwo& lowest, int one, int other) {
    int low = min(one, other), high = max(one, other);
    lowest.second = min(lowest.second, min(high, max(lowest.first, low)));
    lowest.first = min(lowest.first, low);
}

// Tensor cores give a thread two of every eight slots, so four groups take turns.
INLINE int slot_of(int group, int member, int member_bits) {
    int turn = (group / 4 << member_bits) + member;
    return turn / 2 * 8 + group % 4 * 2 + turn % 2;
}

// Similar rows are often stored together. A stride that is coprime to their count sends them to different groups.
INLINE i64 row_in(i64 slot, i64 stride, i64 rows) { return (unsigned long long)(slot * stride) % (unsigned)rows; }

// ---- Instructions that C++ cannot spell ----
#ifdef __CUDA_ARCH__

// CuPy compiles with flush-to-zero, under which a cast would lose subnormal values.
INLINE double widened(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}

INLINE unsigned add_byte_gaps(unsigned left, unsigned right, unsigned sum) {
    asm("vabsdiff4.u32.u32.u32.add %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    return sum;
}

#define MMA(shape_and_types, kind)                                                                         \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                                       \
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right), "r"(next))

// A warp adds the dot products of 16 queries and 8 rows. Lane 4 g + t has queries g and g + 8 by rows 2 t and 2 t + 1.
template <Code code, typename Sum>
INLINE void add_products(Sum (&sums)[4], uint4 left, unsigned right, unsigned next) {
    if constexpr (code == HALVES) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    else if constexpr (code == BYTES) MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
    else MMA("m16n8k256.row.col.s32.b1.b1.s32.and.popc", "+r");
}

INLINE void start_copy(uint4* to_shared, const uint4* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((unsigned)__cvta_generic_to_shared(to_shared)),
                 "l"(from));
}

INLINE void close_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int left_open>
INLINE void await_batches_of_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(left_open) : "memory");
}

#endif

INLINE double widened(double value) { return value; }
INLINE double widened(u8 value) { return value; }

// Add the gaps between four pairs of bytes, each to the power `norm`, where the power 0 counts those that differ.
template <int norm>
INLINE unsigned add_gaps(unsigned left, unsigned right, unsigned sum) {
    if (norm == 1) return add_byte_gaps(left, right, sum);
    unsigned gaps = norm ? __vabsdiffu4(left, right) : __vsetne4(left, right);
    return __dp4a(gaps, gaps, sum);
}

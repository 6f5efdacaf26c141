// Every integer argument is a long long and every real one a double, which is how CuPy passes Python numbers.
// A warp that takes a row leaves as a whole or not at all, so all 32 lanes reach every shuffle.

typedef long long i64;

constexpr int LANES = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

__device__ i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// Read a uint8, float32 or float64 value, as told by its size.
__device__ double value_at(const void* values, i64 item_size, i64 position) {
    if (item_size == 1) return ((const unsigned char*)values)[position];
    if (item_size == 8) return ((const double*)values)[position];
    // CuPy compiles with flush-to-zero, under which a cast would lose subnormal values.
    unsigned bits = ((const unsigned*)values)[position];
    i64 size = bits & 0x7fffffffu;
    double value = size < 0x800000 ? __dmul_rn((double)(int)size, 0x1p-149)
                                   : __longlong_as_double((size << 29) + ((i64)(1023 - 127) << 52));
    return bits >> 31 ? -value : value;
}

// Add the upper half of the lanes to the lower until one is left, as knn_xp.metrics.ordered_sum does.
// Addition commutes, so every lane ends with the same bits.
__device__ double warp_sum(double value) {
    for (int half = LANES / 2; half; half /= 2) value = __dadd_rn(value, __shfl_xor_sync(WHOLE_WARP, value, half));
    return value;
}

__device__ double warp_max(double value) {
    for (int half = LANES / 2; half; half /= 2) value = fmax(value, __shfl_xor_sync(WHOLE_WARP, value, half));
    return value;
}

// Round a value of size at most 2^15 to a float16 that is normal or zero, and return its bits.
__device__ unsigned short round_to_half(double& value) {
    i64 bits = (__double_as_longlong(fabs(value)) + (1LL << 41)) >> 42 << 42;
    double size = __longlong_as_double(bits);
    if (size < 0x1p-14) {
        value = 0;
        return 0;
    }
    unsigned sign = value < 0 ? 0x8000 : 0;
    value = sign ? -size : size;
    return sign | (unsigned)((bits >> 42) - ((1023 - 15) << 10));
}

// One warp a row: round clip((row - centre) * scale, low, high) to a code of int8 (less 128) or float16.
// `squares` gets the code's squared length, and `errors` its squared distance from the unrounded point.
extern "C" __global__ void encode(
    const void* rows, i64 item_size, i64 count, i64 width, const double* centre, double scale, double low,
    double high, void* codes, i64 code_size, i64 code_stride, double* squares, double* errors
) {
    i64 row = thread_number() / LANES, lane = thread_number() % LANES;
    if (row >= count) return;
    double square = 0, error = 0;
    for (i64 column = lane; column < width; column += LANES) {
        double point = (value_at(rows, item_size, row * width + column) - centre[column]) * scale;
        point = fmin(fmax(point, low), high);
        double coded = point;
        if (code_size == 1) {
            coded = rint(point);
            point -= coded;
            coded -= 128;
            ((signed char*)codes)[row * code_stride + column] = (signed char)(int)coded;
        } else {
            ((unsigned short*)codes)[row * code_stride + column] = round_to_half(coded);
            point -= coded;
        }
        square += coded * coded;
        error += point * point;
    }
    square = warp_sum(square);
    error = warp_sum(error);
    if (lane == 0) {
        squares[row] = square;
        errors[row] = error;
    }
}

// One thread for each query and group: the least of `term - 2 * product` over the group's rows.
// Group g holds rows g, g + groups, ..., so neighbouring threads read neighbouring products.
template <typename Score>
__device__ void scan(
    const Score* products, i64 count, i64 stride, const Score* terms, i64 group, i64 groups, Score* minima
) {
    i64 cell = thread_number(), query = cell / groups, first = cell % groups;
    if (query >= count) return;
    products += query * stride;
    Score least = terms[first] - 2 * products[first];
#pragma unroll 8
    for (i64 member = 1; member < group; member++) {
        i64 row = first + member * groups;
        Score score = terms[row] - 2 * products[row];
        least = score < least ? score : least;
    }
    minima[cell] = least;
}

extern "C" __global__ void scan_int32(
    const int* products, i64 count, i64 stride, const int* terms, i64 group, i64 groups, int* minima
) {
    scan(products, count, stride, terms, group, groups, minima);
}

extern "C" __global__ void scan_float32(
    const float* products, i64 count, i64 stride, const float* terms, i64 group, i64 groups, float* minima
) {
    scan(products, count, stride, terms, group, groups, minima);
}

// One warp a pair: the deciding distance of knn_xp.metrics from queries[owners[pair]] to rows[numbers[pair]],
// Euclidean if `rooted` and otherwise squared. The _rn intrinsics are never fused into a multiply-add.
extern "C" __global__ void verify(
    const void* queries, i64 query_size, const void* rows, i64 row_size, i64 width, const i64* owners,
    const i64* numbers, i64 pairs, i64 rooted, double least_safe, double most_safe, double* distances
) {
    i64 pair = thread_number() / LANES, lane = thread_number() % LANES;
    if (pair >= pairs) return;
    i64 query_start = owners[pair] * width, row_start = numbers[pair] * width;
    auto gap_at = [=](i64 column) {
        double ours = value_at(queries, query_size, query_start + column);
        return __dadd_rn(ours, -value_at(rows, row_size, row_start + column));
    };
    double sum = 0;
    for (i64 column = lane; column < width; column += LANES) {
        double gap = gap_at(column);
        sum = __dadd_rn(sum, __dmul_rn(gap, gap));
    }
    sum = warp_sum(sum);
    double distance = rooted ? __dsqrt_rn(sum) : sum;
    if (rooted && (sum < least_safe || sum > most_safe)) {
        // Terms may have been lost to underflow or overflow, so the sum is redone on scaled gaps.
        double largest = 0;
        for (i64 column = lane; column < width; column += LANES) largest = fmax(largest, fabs(gap_at(column)));
        distance = largest = warp_max(largest);
        if (largest > 0 && !isinf(largest)) {
            sum = 0;
            for (i64 column = lane; column < width; column += LANES) {
                double gap = __ddiv_rn(gap_at(column), largest);
                sum = __dadd_rn(sum, __dmul_rn(gap, gap));
            }
            distance = __dmul_rn(largest, __dsqrt_rn(warp_sum(sum)));
        }
    }
    if (lane == 0) distances[pair] = distance;
}

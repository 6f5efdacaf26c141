// The deciding distance of knn_xp.metrics, bit for bit. The _rn intrinsics are never fused into a multiply-add.
// Macros: Query, Row, METRIC, and LEAST_SAFE and MOST_SAFE for its SAFE_SUMS.

enum Metric { EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, CHEBYSHEV, COSINE, HAMMING };

// A team of threads shares one pair. Each holds every eighth lane of the ordered sum.
constexpr int TEAM = 8, LANES_EACH = LANES / TEAM;

INLINE unsigned team_mask() { return 0xffu << (threadIdx.x % LANES / TEAM * TEAM); }

template <typename Value, typename Join>
INLINE Value across_team(Value value, Join join) {
    for (int half = TEAM / 2; half; half /= 2) value = join(value, __shfl_xor_sync(team_mask(), value, half));
    return value;
}

// Join the columns' terms in the order of knn_xp.metrics.ordered_sum. Every thread ends with the same bits.
template <typename Term, typename Join>
INLINE double in_order(int width, Term term, Join join) {
    double lanes[LANES_EACH] = {};
    int first = threadIdx.x % TEAM, whole = width - width % LANES;
#pragma unroll 2
    for (; first < whole; first += LANES)
        for (int lane = 0; lane < LANES_EACH; lane++) lanes[lane] = join(lanes[lane], term(first + TEAM * lane));
    for (int lane = 0; lane < LANES_EACH; lane++)
        if (first + TEAM * lane < width) lanes[lane] = join(lanes[lane], term(first + TEAM * lane));
    return across_team(join(join(lanes[0], lanes[2]), join(lanes[1], lanes[3])), join);
}

template <typename Term>
INLINE double sum_of(int width, Term term) {
    return in_order(width, term, [](double left, double right) { return __dadd_rn(left, right); });
}

template <typename Left, typename Right>
INLINE double sum_of_products(int width, Left left, Right right) {
    return sum_of(width, [=](int column) { return __dmul_rn(left(column), right(column)); });
}

template <typename Value>
INLINE double largest_size(int width, Value value) {
    auto size = [=](int column) { return fabs(value(column)); };
    return in_order(width, size, [](double left, double right) { return left > right ? left : right; });
}

template <typename Value>
INLINE auto divided(Value value, double divisor) {
    return [=](int column) { return __ddiv_rn(value(column), divisor); };
}

INLINE bool is_safe(double sum) { return sum >= LEAST_SAFE && sum <= MOST_SAFE; }

// The rare paths are kept out of line, so that their divisions take no registers from the common ones.
template <typename Gap>
__device__ __noinline__ double rescaled_length(int width, Gap gap) {
    double largest = largest_size(width, gap);
    if (largest == 0 || isinf(largest)) return largest;
    auto scaled = divided(gap, largest);
    return __dmul_rn(largest, __dsqrt_rn(sum_of_products(width, scaled, scaled)));
}

INLINE double cosine_from(double products, double left_squares, double right_squares) {
    double squares = __dmul_rn(left_squares, right_squares);
    double ratio = __ddiv_rn(__dmul_rn(products, products), squares > 0 ? squares : 1);
    double size = __dsqrt_rn(ratio < 1 ? ratio : 1);
    return __dadd_rn(1, products < 0 ? size : -size);
}

template <typename Left, typename Right>
__device__ __noinline__ double rescaled_cosine(int width, Left left, bool left_safe, Right right, bool right_safe) {
    double left_size = left_safe ? 0 : largest_size(width, left);
    double right_size = right_safe ? 0 : largest_size(width, right);
    auto ours = divided(left, left_size > 0 ? left_size : 1);
    auto theirs = divided(right, right_size > 0 ? right_size : 1);
    double products = sum_of_products(width, ours, theirs), our_squares = sum_of_products(width, ours, ours);
    return cosine_from(products, our_squares, sum_of_products(width, theirs, theirs));
}

// Whole numbers sum exactly in any order, so aligned bytes are taken sixteen at a time.
constexpr bool SUMS_BYTES = sizeof(Query) == 1 && sizeof(Row) == 1 && METRIC != CHEBYSHEV && METRIC != COSINE;
constexpr int MOST_SUMMED_BYTES = 1 << 16;

INLINE double sum_over_bytes(const uint4* query, const uint4* row, int pieces) {
    constexpr int NORM = METRIC == HAMMING ? 0 : METRIC == MANHATTAN ? 1 : 2;
    unsigned sum = 0;
#pragma unroll 4
    for (int piece = threadIdx.x % TEAM; piece < pieces; piece += TEAM) {
        uint4 left = query[piece], right = row[piece];
        sum = add_gaps<NORM>(left.x, right.x, add_gaps<NORM>(left.y, right.y, sum));
        sum = add_gaps<NORM>(left.z, right.z, add_gaps<NORM>(left.w, right.w, sum));
    }
    return across_team(sum, [](unsigned left, unsigned right) { return left + right; });
}

INLINE double deciding_distance(const Query* __restrict__ query, const Row* __restrict__ row, int width) {
    auto left = [=](int column) { return widened(query[column]); };
    auto right = [=](int column) { return widened(row[column]); };
    auto gap = [=](int column) { return __dadd_rn(left(column), -right(column)); };
    if constexpr (METRIC == CHEBYSHEV) {
        return largest_size(width, gap);
    } else if constexpr (METRIC == COSINE) {
        double ours = sum_of_products(width, left, left), theirs = sum_of_products(width, right, right);
        if (is_safe(ours) && is_safe(theirs)) return cosine_from(sum_of_products(width, left, right), ours, theirs);
        return rescaled_cosine(width, left, is_safe(ours), right, is_safe(theirs));
    } else {
        bool as_bytes = SUMS_BYTES && width <= MOST_SUMMED_BYTES && ((i64)query | (i64)row | width) % 16 == 0;
        double sum;
        if (as_bytes) sum = sum_over_bytes((const uint4*)query, (const uint4*)row, width / 16);
        else if (METRIC == MANHATTAN) sum = sum_of(width, [=](int column) { return fabs(gap(column)); });
        else if (METRIC == HAMMING) sum = sum_of(width, [=](int column) { return gap(column) != 0 ? 1.0 : 0.0; });
        else sum = sum_of_products(width, gap, gap);
        if (METRIC == HAMMING) return __ddiv_rn(sum, width);
        if (METRIC != EUCLIDEAN) return sum;
        return SUMS_BYTES || is_safe(sum) ? __dsqrt_rn(sum) : rescaled_length(width, gap);
    }
}

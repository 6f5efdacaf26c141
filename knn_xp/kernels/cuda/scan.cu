// Score every pair of a query and a row on tensor cores, and keep each group's two lowest keys.
// Scores stay in registers: writing them out and reading them back would take longer than computing them.
// Macros: CODE, NORM, and the shape of a block: QUERY_WARPS by ROW_WARPS, with STAGES slabs of DEPTH steps in flight.

constexpr int THREADS = LANES * QUERY_WARPS * ROW_WARPS;
// Sizes in units of 16 bytes: a step of a strip, a slab of a strip, and a slab of all the strips of a block.
constexpr int STEP = FRAGMENTS * LANES, SLAB = DEPTH * STEP, STAGE = (QUERY_WARPS + ROW_WARPS) * SLAB;
// Blocks that run together share this many tiles of queries, so that those stay in the L2 cache.
constexpr int BAND = 32;

template <bool real> struct SumOf { typedef int type; };
template <> struct SumOf<true> { typedef float type; };
typedef SumOf<CODE == HALVES>::type Sum;

// A warp compares a strip of queries with a strip of rows. sums[m][n] is for queries from 16 m and rows from 8 n.
typedef Sum Sums[FRAGMENTS][2 * FRAGMENTS][4];

struct Operands {
    uint4 queries[FRAGMENTS], rows[FRAGMENTS];

    INLINE void load(const uint4* query_step, const uint4* row_step) {
        for (int m = 0; m < FRAGMENTS; m++) queries[m] = query_step[m * LANES], rows[m] = row_step[m * LANES];
    }

    INLINE unsigned row_word(int n, int second) const {
        uint4 four = rows[n / 2];
        return n % 2 ? second ? four.w : four.z : second ? four.y : four.x;
    }
};

template <Code code>
INLINE void accumulate(Sums& sums, const Operands& step) {
    if constexpr (code != BYTE_GAPS) {
#pragma unroll
        for (int n = 0; n < 2 * FRAGMENTS; n++)
#pragma unroll
            for (int m = 0; m < FRAGMENTS; m++)
                add_products<code>(sums[m][n], step.queries[m], step.row_word(n, 0), step.row_word(n, 1));
    } else {
        // Tensor cores cannot take absolute differences, so lanes pass their words around and fill the same sums.
#pragma unroll 1
        for (int turn = 0; turn < 4; turn++) {
            auto passed = [=](unsigned word) { return __shfl_xor_sync(WHOLE_WARP, word, turn); };
            uint4 queries[FRAGMENTS];
#pragma unroll
            for (int m = 0; m < FRAGMENTS; m++) {
                uint4 own = step.queries[m];
                queries[m] = {passed(own.x), passed(own.y), passed(own.z), passed(own.w)};
            }
#pragma unroll
            for (int row = 0; row < 4 * FRAGMENTS; row++) {
                int n = row / 2, odd = row % 2, quarter = threadIdx.x % 4;
                int holder = 4 * (2 * quarter + odd) + (quarter ^ turn);
                unsigned first = __shfl_sync(WHOLE_WARP, step.row_word(n, 0), holder);
                unsigned second = __shfl_sync(WHOLE_WARP, step.row_word(n, 1), holder);
#pragma unroll
                for (int m = 0; m < FRAGMENTS; m++) {
                    Sum &upper = sums[m][n][odd], &lower = sums[m][n][2 + odd];
                    upper = add_gaps<NORM>(queries[m].x, first, add_gaps<NORM>(queries[m].z, second, upper));
                    lower = add_gaps<NORM>(queries[m].y, first, add_gaps<NORM>(queries[m].w, second, lower));
                }
            }
        }
    }
}

template <int size>
INLINE void start_copies(uint4* to, const uint4* from) {
    for (int place = 0; place < size; place += LANES) start_copy(to + place, from + place);
}

// A float score that is not negative sorts like its bits, and a negative one is below every limit either way.
INLINE int bound_of(float sum, int query_term, int row_term, int) {
    return __float_as_int(fmaf(sum, -2, __int_as_float(query_term) + __int_as_float(row_term)));
}

// The parts may overflow, but a real pair's score does not.
INLINE int bound_of(int sum, int query_term, int row_term, int weight) {
    return (unsigned)sum * weight + query_term + row_term;
}

// Each warp takes `run` strips of rows in turn, a whole number of groups. An int score is `weight * sum` plus terms.
extern "C" __global__ void __launch_bounds__(THREADS, 2) scan(
    const unsigned* query_codes, const int* query_terms, i64 count, const unsigned* row_codes, const int* row_terms,
    i64 row_strips, i64 steps, i64 weight, i64 run, i64 groups, i64 member_bits, int* keys
) {
    // The shuffle tells the compiler that a warp's lanes agree on its number, and so branch together.
    const int lane = threadIdx.x % LANES, warp = __shfl_sync(WHOLE_WARP, threadIdx.x / LANES, 0), slabs = steps / DEPTH;
    const int query_warp = warp / ROW_WARPS, row_warp = warp % ROW_WARPS, mask = (1 << member_bits) - 1;
    const int query_strips = (count + STRIP - 1) / STRIP, strips = row_strips, length = run;
    const int query_tiles = (query_strips + QUERY_WARPS - 1) / QUERY_WARPS, row_tiles = gridDim.x / query_tiles;
    const int band = blockIdx.x / (BAND * row_tiles), in_band = blockIdx.x % (BAND * row_tiles);
    const int band_tiles = min(BAND, query_tiles - band * BAND);
    const int first_query_strip = (band * BAND + in_band % band_tiles) * QUERY_WARPS;
    const int first_row_strip = in_band / band_tiles * ROW_WARPS * length;
    const int turns = min(length, strips - first_row_strip);

    const bool has_queries = first_query_strip + query_warp < query_strips;
    const int first_query = (first_query_strip + query_warp) * STRIP + lane / 4;
    int own_terms[2 * FRAGMENTS];
    LowestTwo lowest[2 * FRAGMENTS];
    for (int query = 0; query < 2 * FRAGMENTS; query++) {
        own_terms[query] = has_queries ? query_terms[first_query + 8 * query] : 0;
        lowest[query] = {NO_KEY, NO_KEY};
    }

    Operands operands[2];
    // Slabs are copied to shared memory several ahead of their use, each by the warps that will read it.
    constexpr int QUERY_PART = SLAB / ROW_WARPS, ROW_PART = SLAB / QUERY_WARPS;
    const int own_row_strip = first_row_strip + row_warp * length;
    const uint4* next_queries = (const uint4*)query_codes + (i64)(first_query_strip + query_warp) * slabs * SLAB;
    const uint4* next_rows = (const uint4*)row_codes + (i64)own_row_strip * slabs * SLAB;
    next_queries += row_warp * QUERY_PART + lane, next_rows += query_warp * ROW_PART + lane;
    uint4* const held_queries = shared_memory + query_warp * SLAB + lane;
    uint4* const held_rows = shared_memory + (QUERY_WARPS + row_warp) * SLAB + lane;
    int query_slabs_left = has_queries ? turns * slabs : 0, row_slabs_left = min(turns, strips - own_row_strip) * slabs;
    int next_slab = 0, filling = 0, reading = 0;
    auto following = [](int stage) { return stage == (STAGES - 1) * STAGE ? 0 : stage + STAGE; };
    auto copy_next_slab = [&] {
        if (query_slabs_left-- > 0)
            start_copies<QUERY_PART>(held_queries + filling + row_warp * QUERY_PART, next_queries + next_slab * SLAB);
        if (row_slabs_left-- > 0) start_copies<ROW_PART>(held_rows + filling + query_warp * ROW_PART, next_rows);
        close_batch_of_copies();
        next_rows += SLAB, next_slab = next_slab + 1 == slabs ? 0 : next_slab + 1, filling = following(filling);
    };
    auto load = [&](int step) {
        operands[step % 2].load(held_queries + reading + step * STEP, held_rows + reading + step * STEP);
    };
    for (int ahead = 1; ahead < STAGES; ahead++) copy_next_slab();
    await_batches_of_copies<STAGES - 2>();
    __syncthreads();
    load(0);

    for (int turn = 0; turn < turns; turn++) {
        const int strip = first_row_strip + row_warp * length + turn;
        const bool busy = has_queries && strip < strips;
        const int2 row_term = busy ? ((const int2*)row_terms)[strip * (STRIP / 2) + lane] : int2{0, 0};
        // An idle warp multiplies rubbish, since a branch here would slow the others by a fifth.
        Sums sums = {};
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++)
#pragma unroll
            for (int step = 0; step < DEPTH; step++) {
                // Past this barrier the next slab has arrived, and every warp has read the last of this one.
                if (step == DEPTH - 1) {
                    await_batches_of_copies<STAGES - 2>();
                    __syncthreads();
                    reading = following(reading);
                }
                load((step + 1) % DEPTH);
                if (step == 0) copy_next_slab();
                accumulate<CODE>(sums, operands[step % 2]);
            }
        if (!busy) continue;

#pragma unroll
        for (int n = 0; n < 2 * FRAGMENTS; n++) {
            const int holder = 4 * n + lane % 4, position = strip * (STRIP / 4) + 2 * n, member = position & mask;
            const int terms[] = {
                __shfl_sync(WHOLE_WARP, row_term.x, holder), __shfl_sync(WHOLE_WARP, row_term.y, holder)
            };
#pragma unroll
            for (int query = 0; query < 2 * FRAGMENTS; query++) {
                auto key = [&](int odd) {
                    Sum sum = sums[query / 2][n][query % 2 * 2 + odd];
                    return key_of(bound_of(sum, own_terms[query], terms[odd], weight), member + odd, mask);
                };
                admit(lowest[query], key(0), key(1));
            }
            if (member + 1 == mask || (n + 1 == 2 * FRAGMENTS && strip + 1 == strips)) {
                LowestTwo* to = (LowestTwo*)keys + first_query * groups + (position >> member_bits) * 4 + lane % 4;
#pragma unroll
                for (int query = 0; query < 2 * FRAGMENTS; query++, to += 8 * groups) {
                    if (first_query + 8 * query < (int)count) *to = lowest[query];
                    lowest[query] = {NO_KEY, NO_KEY};
                }
            }
        }
    }
}

// From a scan's keys to a query's nearest rows: one block a query verifies and selects.
//
// The k most promising rows are verified first, which gives a radius and so a limit on keys. A group's lowest row is
// then verified if its first key is within the limit, and its other rows if its second key is.

constexpr int NOBODY = 0x7fffffff, MOST_COUNTED = 64;
constexpr i64 NO_ROW = 0x7fffffffffffffff;

// How keys were made: as the high words of distances, or as the bits of float or int scores.
enum Scores { DISTANCES, FLOATS, INTS };

// Rows with their distances, or groups with their keys.
struct List {
    double* values;
    int* numbers;

    INLINE void set(int place, double value, int number) const { values[place] = value, numbers[place] = number; }

    static INLINE bool precedes(double value, int number, double other_value, int other_number) {
        return value < other_value || (value == other_value && number < other_number);
    }

    // Sort by (value, number). In a short list, each thread counts the entries that come before its own.
    INLINE void sort(int length) const {
        if (length > min((int)blockDim.x, MOST_COUNTED)) return sort_by_network(length);
        const int own = threadIdx.x;
        const double value = own < length ? values[own] : 0;
        const int number = own < length ? numbers[own] : 0;
        int rank = 0;
        // Only blanks can be equal, and they keep their order.
        if (own < length)
            for (int other = 0; other < length; other++)
                rank += precedes(values[other], numbers[other] - (other < own), value, number);
        __syncthreads();
        if (own < length) set(rank, value, number);
        __syncthreads();
    }

    // A bitonic network whose comparisons all point one way, so that any length will do.
    INLINE void sort_by_network(int length) const {
        for (unsigned size = 2; size / 2 < length; size *= 2)
            for (int gap = size / 2, flip = size - 1; gap; gap /= 2, flip = gap) {
                for (int pair = threadIdx.x;; pair += blockDim.x) {
                    int low = pair + (pair & -gap), high = low ^ flip;
                    if (low >= length) break;
                    if (high >= length) continue;
                    double ours = values[low], theirs = values[high];
                    int our_number = numbers[low], their_number = numbers[high];
                    if (precedes(theirs, their_number, ours, our_number))
                        set(low, theirs, their_number), set(high, ours, our_number);
                }
                __syncthreads();
            }
    }
};

// Each block answers one query from `groups_each` of its groups. `scores` to `floor` are code.Bound. A block that
// would verify more than `budget` rows gives up, and adds its query to `unfinished`, whose first entry counts them.
// Lists too long for shared memory are in `spill`.
extern "C" __global__ void __launch_bounds__(1024) settle(
    const Query* queries, const Row* rows, i64 row_count, i64 width, i64 stride, int* keys, i64 all_groups,
    i64 groups_each, i64 member_bits, const double* radii, const double* slacks, i64 scores, double factor,
    double offset, i64 root, double scale, i64 squared, double gain, double floor, i64 k, i64 room, double* spill,
    i64 budget, int* unfinished, double* distances, i64* indices
) {
    const unsigned parts = (unsigned)(all_groups + groups_each - 1) / (unsigned)groups_each;
    const i64 block = blockIdx.x, query = blockIdx.x / parts;
    const int first_group = blockIdx.x % parts * groups_each, groups = min(groups_each, all_groups - first_group);
    const int thread = threadIdx.x, threads = blockDim.x, members = 1 << member_bits, mask = members - 1;
    const double infinity = __longlong_as_double(0x7ff0000000000000);
    LowestTwo* lowest = (LowestTwo*)keys + query * all_groups + first_group;
    int& listed = *(int*)shared_memory;
    double* memory = spill ? spill + block * (room + room / 2) : (double*)(shared_memory + 1);
    const List list = {memory, (int*)(memory + room)};

    // The highest key of any row within `radius`. It stays below the keys that mark a row as taken.
    auto limit_for = [&](double radius) {
        if (scores == DISTANCES) return __double2hiint(fabs(radius)) | mask;
        double reach = __dmul_rn(factor, __dadd_rn(radius, offset));
        reach = __dadd_rn(__dmul_rn(scale, root ? __dsqrt_rn(reach) : reach), slacks[query]);
        double highest = __dadd_rn(__dmul_rn(gain, squared ? __dmul_rn(reach, reach) : reach), floor);
        return (scores == FLOATS ? __float_as_int(__double2float_ru(highest)) : (int)fmin(highest, 0x1p30)) | mask;
    };
    int limit = limit_for(radii[query]);

    // Each of a few times k buckets offers its lowest key, and the best k of those become the first slots to verify.
    const int buckets = min((i64)groups, max((i64)threads, 3 * k));
    for (int bucket = thread; bucket < buckets; bucket += threads) {
        int least = NO_KEY, leader = bucket;
#pragma unroll 4
        for (int group = bucket; group < groups; group += buckets) {
            int key = lowest[group].first;
            if (key < least) least = key, leader = group;
        }
        list.set(bucket, least, leader);
    }
    __syncthreads();
    list.sort(buckets);
    int kept = 0, held = min((i64)buckets, k);
    for (int place = thread; place < held; place += threads) {
        int key = (int)list.values[place], group = list.numbers[place];
        list.numbers[place] = key <= limit ? slot_of(first_group + group, key & mask, member_bits) : NOBODY;
        lowest[group].first = key_of(NO_KEY, key & mask, mask);
    }
    __syncthreads();

    // Each thread walks its own groups, and picks up where it stopped if the list was full.
    int group = thread, member = 0;
    for (bool more = true;;) {
        bool improves = kept < k;
        for (int place = kept + thread / TEAM; place < held; place += threads / TEAM) {
            int slot = list.numbers[place], row = slot < row_count ? row_in(slot, stride, row_count) : NOBODY;
            double distance = infinity;
            if (row != NOBODY) distance = deciding_distance(queries + query * width, rows + row * width, width);
            improves = improves || List::precedes(distance, row, list.values[k - 1], list.numbers[k - 1]);
            __syncwarp(team_mask());
            if (thread % TEAM == 0) list.set(place, distance, row);
        }
        budget -= held - kept;
        kept = min((i64)held, k);
        if (thread == 0) listed = kept;
        // Among many tied rows, few rounds bring a new neighbour.
        if (__syncthreads_or(improves)) list.sort(held);
        if (!more) break;
        if (budget < 0) {
            if (thread == 0) unfinished[1 + atomicAdd(unfinished, 1)] = query;
            return;
        }
        if (kept == k) limit = min(limit, limit_for(list.values[k - 1]));

        for (; group < groups; group += threads, member = 0) {
            LowestTwo two = lowest[group];
            if (min(two.first, two.second) > limit) continue;
            int leader = two.first & mask, last = two.second <= limit ? mask : leader;
            for (member = two.second <= limit ? member : max(member, leader); member <= last; member++) {
                if (member == leader && two.first > limit) continue;
                int place = atomicAdd(&listed, 1);
                if (place >= room) break;
                list.numbers[place] = slot_of(first_group + group, member, member_bits);
            }
            if (member <= last) break;
        }
        more = __syncthreads_or(group < groups);
        held = min((i64)listed, room);
        if (held == kept) break;
        __syncthreads();
    }

    for (int place = thread; place < k; place += threads) {
        bool filled = place < kept && list.numbers[place] != NOBODY;
        distances[block * k + place] = filled ? list.values[place] : infinity;
        indices[block * k + place] = filled ? list.numbers[place] : NO_ROW;
    }
}

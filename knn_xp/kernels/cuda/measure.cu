// A scan without codes: one team for each query and group, whose keys are the high words of deciding distances.

extern "C" __global__ void __launch_bounds__(256, 4) measure(
    const Query* queries, i64 count, const Row* rows, i64 row_count, i64 width, i64 groups, i64 member_bits,
    int* keys
) {
    // Neighbouring teams take the same rows, which then come from the cache.
    i64 task = thread_number() / TEAM, query = task % count, group = task / count;
    if (group >= groups) return;
    int members = 1 << member_bits;
    LowestTwo lowest = {NO_KEY, NO_KEY};
    for (int member = 0; member < members; member++) {
        i64 row = slot_of(group, member, member_bits);
        if (row >= row_count) break;
        double distance = deciding_distance(queries + query * width, rows + row * width, width);
        admit(lowest, key_of(__double2hiint(distance), member, members - 1), NO_KEY);
    }
    if (threadIdx.x % TEAM == 0) ((LowestTwo*)keys)[query * groups + group] = lowest;
}

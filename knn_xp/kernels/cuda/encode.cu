// One warp a row: round clip((row - centre) * scale) to a code, and measure how far that moved it.
// Macros: Row, CODE, NORM (of the slack: 0, 1 or 2), UNIT (scale rows to length 1 first), and ARE_QUERIES.

constexpr double LOWEST = CODE == HALVES ? -0x1p15 : 0, HIGHEST = CODE == HALVES ? 0x1p15 : CODE == BITS ? 1 : 255;
// A word holds ADJACENT columns side by side. Bits have eight such layers, from far apart, so that loads coalesce.
constexpr int ADJACENT = CODE == HALVES ? 2 : 4, LAYERS = CODE == BITS ? 8 : 1;

INLINE double warp_sum(double value) {
    for (int half = LANES / 2; half; half /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, half);
    return value;
}

// Round a value between LOWEST and HIGHEST, and return its code. A float16 is normal or zero.
INLINE unsigned round_to_code(double& value) {
    if (CODE != HALVES) return (unsigned)(value = rint(value));
    int high = (__double2hiint(fabs(value)) + (1 << 9)) >> 10, bits = high - ((1023 - 15) << 10);
    bool negative = value < 0, normal = bits >= 1 << 10;
    value = normal ? __hiloint2double(high << 10 | (unsigned)negative << 31, 0) : 0;
    return normal ? negative << 15 | bits : 0;
}

// Two factors that bring a row to length 1. The first is a power of two that keeps its squares in range.
struct ToUnit {
    double power, rest;
};

INLINE ToUnit to_unit(const Row* row, int width) {
    auto squares_at = [=](double power) {
        double sum = 0;
        for (int column = threadIdx.x % LANES; column < width; column += LANES) {
            double value = widened(row[column]) * power;
            sum += value * value;
        }
        return warp_sum(sum);
    };
    double power = 1, squares = squares_at(power);
    if (squares < 0x1p-400 || squares > 0x1p400) squares = squares_at(power = squares < 1 ? 0x1p600 : 0x1p-600);
    return {power, squares > 0 ? 1 / sqrt(squares) : 1};
}

// Code a word of bytes that need no rounding: as they are, or as bits if each is `zero` or `one`.
INLINE bool code_exactly(const unsigned* quads, int count, int word, int words, int zero, int one, unsigned& code) {
    if (CODE != BITS) {
        code = word < count ? quads[word] : 0;
        return true;
    }
    unsigned zeros = zero * 0x01010101u, change = zero ^ one, strays = code = 0;
    int shift = __ffs(change) - 1;
#pragma unroll
    for (int layer = 0; layer < LAYERS; layer++) {
        int quad = layer * words + word;
        unsigned changed = quad < count ? quads[quad] ^ zeros : 0, bits = changed >> shift & 0x01010101u;
        strays |= bits * change ^ changed;
        code |= bits << layer;
    }
    return !strays;
}

// `zero` and `one` are the bytes that the map takes to exactly 0 and 1 in every column, or equal if there are none.
// A row's term is `kept * |code|^2 - spread * slack^NORM`, times `unit`. Its slack is stored only for queries.
extern "C" __global__ void __launch_bounds__(256) encode(
    const Row* rows, i64 count, i64 width, i64 stride, const double* centre, double scale, i64 zero, i64 one,
    i64 steps, double kept, double spread, double unit, double underflow, unsigned* codes, int* terms, double* slacks
) {
    const i64 slot = thread_number() / LANES;
    const int lane = threadIdx.x % LANES, words = steps * STEP_WORDS;
    const bool blank = slot >= count;
    const Row* row = rows + (blank ? 0 : ARE_QUERIES ? slot : row_in(slot, stride, count)) * width;
    const int columns = blank ? 0 : width;
    const bool exact = sizeof(Row) == 1 && CODE != HALVES && zero != one && ((i64)row | width) % 4 == 0;
    ToUnit factors = {1, 1};
    if (UNIT) factors = to_unit(row, columns);

    double squares = 0, errors = 0;
    unsigned whole_squares = 0;
    for (int word = lane; word < words; word += LANES) {
        unsigned code;
        if (!exact || !code_exactly((const unsigned*)row, columns / 4, word, words, zero, one, code)) {
            code = 0;
            for (int layer = 0; layer < LAYERS; layer++)
#pragma unroll
                for (int place = 0; place < ADJACENT; place++) {
                    int column = (layer * words + word) * ADJACENT + place;
                    if (column >= columns) continue;
                    double value = widened(row[column]);
                    if (UNIT) value = __dmul_rn(value * factors.power, factors.rest);
                    double point = fmin(fmax((value - centre[column]) * scale, LOWEST), HIGHEST), coded = point;
                    code |= round_to_code(coded) << (32 / ADJACENT * place + layer);
                    errors += NORM == 2 ? (point - coded) * (point - coded) : fabs(point - coded);
                    if (CODE == HALVES) squares += coded * coded;
                }
        }
        if (CODE != HALVES) whole_squares += CODE == BITS ? __popc(code) : __dp4a(code, code, 0u);
        // Queries are the left operand, whose four words alternate between the two rows that a lane holds.
        int lower = slot / 8 % 2, second = word % 2;
        i64 fragment = (slot / STRIP * steps + word / STEP_WORDS) * FRAGMENTS + slot % STRIP / 16;
        int holder = slot % 8 * 4 + word % STEP_WORDS / 2;
        codes[(fragment * LANES + holder) * 4 + (ARE_QUERIES ? 2 * second + lower : 2 * lower + second)] = code;
    }
    squares = CODE == HALVES ? warp_sum(squares) : __reduce_add_sync(WHOLE_WARP, whole_squares);
    if (__any_sync(WHOLE_WARP, errors > 0)) errors = NORM == 2 ? sqrt(warp_sum(errors)) : warp_sum(errors);
    if (lane) return;

    // Centring and scaling move a point by under 2^-51 of its length, which is at most the code's plus the errors.
    // The squares of whole numbers sum to at least their length, in either norm.
    double length = CODE == HALVES ? sqrt(squares) : squares;
    double slack = NORM ? (1 + 0x1p-30) * errors + 0x1p-50 * length + underflow : 0;
    double term = kept * squares - (ARE_QUERIES ? 0 : spread * (NORM == 2 ? slack * slack : slack));
    if (CODE == HALVES) terms[slot] = __float_as_int(blank ? 0x1p120f : (float)term);
    else terms[slot] = blank ? 1 << 30 : (int)floor(fmax(term * unit, -0x1p30));
    if (ARE_QUERIES) slacks[slot] = slack;
}

// Just enough of CUDA's threads for a C++ compiler to build the kernels and run them, one block at a time.
//
// Each thread has a stack of its own, and runs until it must wait for others. The last to be freed runs first, so
// threads overtake each other wherever a kernel lets them.

#include <ucontext.h>

#include <cstring>
#include <functional>
#include <memory>
#include <vector>

struct Coordinate {
    unsigned x;
};
static Coordinate gridDim, blockIdx, blockDim, threadIdx;

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
uint4 shared_memory[49 * 1024 / sizeof(uint4)];

struct Thread {
    void* resume[5];
    bool started;
};
static Thread threads_of_block[1024];
static std::vector<unsigned> ready;
static void* scheduler[5];

// Other threads run inside these functions. Were g++ to look into them, it would trust registers to survive a call.
#define OPAQUE __attribute__((noinline, noipa))

OPAQUE static void jump_to(void** place) { __builtin_longjmp(place, 1); }

OPAQUE static void give_way() {
    if (!__builtin_setjmp(threads_of_block[threadIdx.x].resume)) jump_to(scheduler);
}

// Threads wait here for each other. The last to arrive calls `then` before any goes on.
struct Meeting {
    std::vector<unsigned> waiting;
    unsigned round;

    template <typename Then>
    void meet(unsigned expected, Then then) {
        if (waiting.size() + 1 < expected) {
            waiting.push_back(threadIdx.x);
            return give_way();
        }
        then();
        round++;
        ready.insert(ready.end(), waiting.begin(), waiting.end());
        waiting.clear();
    }
};

// Every lane in `mask` offers a value, and sees those of all the others, by lane. A mask is a warp or 8 lanes of one.
template <typename Value>
static const Value* exchange(unsigned mask, Value value) {
    static struct : Meeting {
        Value offered[2][32];
    } meetings[32][5];
    unsigned lane = threadIdx.x % 32;
    if (!(mask >> lane & 1)) give_way();
    auto& meeting = meetings[threadIdx.x / 32][~mask ? lane / 8 : 4];
    Value* offered = meeting.offered[meeting.round % 2];
    offered[lane] = value;
    meeting.meet(__builtin_popcount(mask), [] {});
    return offered;
}

static Meeting whole_block, end_of_block;

static int __syncthreads_or(int vote) {
    static int votes, outcome;
    votes |= vote != 0;
    whole_block.meet(blockDim.x, [] { outcome = votes, votes = 0; });
    return outcome;
}

static void __syncthreads() { __syncthreads_or(0); }

static std::function<void()> kernel;
static unsigned finished, shared_bytes;

// Shared memory starts each block full of rubbish, and what lies past the size asked for must stay so.
static bool refresh_shared_memory() {
    auto* bytes = (unsigned char*)shared_memory;
    bool intact = true;
    for (unsigned place = shared_bytes; place < shared_bytes + 256; place++) intact &= bytes[place] == 0xA5;
    std::memset(bytes, 0xA5, shared_bytes + 256);
    return intact;
}

static void run_thread() {
    static bool intact;
    for (intact = true; blockIdx.x < gridDim.x;) {
        kernel();
        end_of_block.meet(blockDim.x, [] {
            intact = refresh_shared_memory();
            blockIdx.x = intact ? blockIdx.x + 1 : gridDim.x;
        });
    }
    finished += intact;
    jump_to(scheduler);
}

OPAQUE static void run_until_it_waits(unsigned number) {
    constexpr size_t STACK = 64 << 10;
    static std::unique_ptr<char[]> stacks(new char[1024 * STACK]);
    static ucontext_t start;
    if (__builtin_setjmp(scheduler)) return;
    threadIdx.x = number;
    Thread& thread = threads_of_block[number];
    if (thread.started) jump_to(thread.resume);
    thread.started = true;
    getcontext(&start);
    start.uc_stack.ss_sp = &stacks[number * STACK], start.uc_stack.ss_size = STACK;
    makecontext(&start, run_thread, 0);
    setcontext(&start);
}

// Return false if threads were left waiting for others, which would hang a GPU, or overran shared memory.
static bool run_grid(unsigned blocks, unsigned threads, unsigned shared, std::function<void()> call) {
    gridDim.x = blocks, blockDim.x = threads, blockIdx.x = finished = 0, shared_bytes = shared, kernel = call;
    refresh_shared_memory();
    for (unsigned number = 0; number < threads; number++) {
        threads_of_block[number].started = false;
        ready.push_back(number);
    }
    while (!ready.empty()) {
        unsigned number = ready.back();
        ready.pop_back();
        run_until_it_waits(number);
    }
    return finished == threads;
}

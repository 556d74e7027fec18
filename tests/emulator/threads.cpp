// A warp runs as far ahead of the others as it can, so a missing barrier changes the result. Every other block runs
// its warps and lanes backwards, so that neither order hides one.

// The checked `longjmp` refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "threads.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>

#include "numbers.h"
#include "traffic.h"

namespace emulator {

Coordinates coordinates;
alignas(16) char dynamic_shared[MOST_DYNAMIC_BYTES];

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;

enum class State { ready, at_warp, at_block, done };

struct Thread {
    jmp_buf resume;
    bool has_stack;
    State state;
    WarpWork work;
    std::vector<std::pair<void*, std::array<unsigned, 4>>> copies;
};

Thread threads[MOST_THREADS];
void* operands[MOST_THREADS];
// An odd size keeps the stacks' tops in different sets of the cache.
alignas(64) char stacks[MOST_THREADS][(64 << 10) + 1088];
jmp_buf scheduler;
const Kernel* running;
const void* running_params;
const char* failure;

// `swapcontext` makes a system call for the signal mask on every switch, so contexts are used only to start a stack.
void pause(State state) {
    threads[coordinates.thread.x].state = state;
    if (!_setjmp(threads[coordinates.thread.x].resume)) _longjmp(scheduler, 1);
}

void thread_main() {
    for (;;) {
        running->run(running_params);
        pause(State::done);
    }
}

void resume(unsigned index) {
    coordinates.thread = {index, 0, 0};
    if (_setjmp(scheduler)) return;
    if (threads[index].has_stack) _longjmp(threads[index].resume, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[index], 0, sizeof stacks[index]};
    makecontext(&context, thread_main, 0);
    threads[index].has_stack = true;
    setcontext(&context);
}

// Runs a warp until each of its lanes has finished or is waiting at a block barrier.
void run_warp(unsigned first, bool backwards) {
    while (!failure) {
        unsigned met = 0;
        for (unsigned turn = 0; turn < WARP && !failure; turn++) {
            const unsigned index = first + (backwards ? WARP - 1 - turn : turn);
            if (threads[index].state == State::ready) resume(index);
            met += threads[index].state == State::at_warp;
        }
        if (met == 0 || failure) return;
        for (unsigned index = first; index < first + WARP; index++) {
            if (met < WARP || threads[index].work != threads[first].work) failure = "a warp's lanes went different ways";
            threads[index].state = State::ready;
        }
        if (!failure) threads[first].work(operands + first);
    }
}

void run_block(unsigned count, bool backwards) {
    memset(running->shared_start, 0xff, running->shared_end - running->shared_start);
    for (unsigned waiting = count; waiting > 0 && !failure;) {
        for (unsigned index = 0; index < count; index++) threads[index].state = State::ready;
        for (unsigned turn = 0; turn < count; turn += WARP) run_warp(backwards ? count - WARP - turn : turn, backwards);
        waiting = 0;
        for (unsigned index = 0; index < count; index++) waiting += threads[index].state == State::at_block;
        if (waiting > 0 && waiting < count && !failure) failure = "some threads ended while others wait at a barrier";
    }
    for (unsigned index = 0; index < count && !failure; index++) {
        if (!threads[index].copies.empty()) failure = "a thread ended with a copy under way";
    }
}

}  // namespace

bool launch(const Kernel& kernel, Size blocks, Size block, size_t dynamic_bytes, const void* params) {
    static bool backwards;
    running = &kernel, running_params = params, coordinates.blocks = blocks, coordinates.threads = block;
    for (unsigned index = 0; index < blocks.x * blocks.y * blocks.z && !failure; index++) {
        coordinates.block = {index % blocks.x, index / blocks.x % blocks.y, index / blocks.x / blocks.y};
        memset(dynamic_shared, 0xff, dynamic_bytes);
        run_block(block.x, backwards = !backwards);
    }
    end_launch(kernel.name);
    if (failure) fprintf(stderr, "emulator: %s\n", failure);
    return !failure;
}

void fault(const char* cause) {
    failure = cause;
    _longjmp(scheduler, 1);
}

void meet_warp(void* own, WarpWork work) {
    operands[coordinates.thread.x] = own, threads[coordinates.thread.x].work = work;
    pause(State::at_warp);
}

void meet_block() { pause(State::at_block); }

std::vector<std::pair<void*, std::array<unsigned, 4>>>& copies_under_way() { return threads[coordinates.thread.x].copies; }

void multiply_fragments(Fragments* const* lanes) {
    float a[16][16], b[16][8];
    for (unsigned lane = 0; lane < WARP; lane++) {
        for (int half = 0; half < 2; half++) {
            const int group = lane / 4, depth = lane % 4 * 2 + half;
            for (int i = 0; i < 4; i++) a[group + i % 2 * 8][depth + i / 2 * 8] = from_bf16(lanes[lane]->a[i] >> 16 * half);
            for (int i = 0; i < 2; i++) b[depth + i * 8][group] = from_bf16(lanes[lane]->b[i] >> 16 * half);
        }
    }
    for (int row = 0; row < 16; row++) {
        float sums[8] = {};
        for (int depth = 0; depth < 16; depth++) {
            for (int column = 0; column < 8; column++) sums[column] += a[row][depth] * b[depth][column];
        }
        for (int column = 0; column < 8; column++) lanes[row % 8 * 4 + column / 2]->sums[row / 8 * 2 + column % 2] += sums[column];
    }
}

}  // namespace emulator

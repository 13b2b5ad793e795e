// Parallel regions on PyTorch's OpenMP threads: a second pool would fight it for the cores.
#pragma once
#include "vector.h"

// Entry points of the runtime that PyTorch has loaded. Intel's runtime, which it uses on Windows,
// lacks GNU's two there, and `parallel` is then null.
typedef struct {
    int (*thread_num)(void);
    int (*num_threads)(void);
    void (*parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int32_t (*kmp_thread)(void *location);
    void (*kmp_push_threads)(void *location, int32_t thread, int32_t threads);
    void (*kmp_fork)(void *location, int32_t count, void (*body)(int32_t *, int32_t *, void *), ...);
    void (*kmp_barrier)(void *location, int32_t thread);
} OpenMP;

// Intel's entry points take the place in the source that they are called from.
static struct {
    int32_t reserved, flags, unused[2];
    const char *source;
} location = {.flags = 2, .source = ";unknown;unknown;0;0;;"};

typedef struct {
    const OpenMP *openmp;
    i64 index, count;
} Thread;

typedef struct {
    const OpenMP *openmp;
    void (*body)(Thread, void *);
    void *argument;
} Region;

static void enter_region(void *pointer) {
    Region *region = pointer;
    const OpenMP *openmp = region->openmp;
    region->body((Thread){openmp, openmp->thread_num(), openmp->num_threads()}, region->argument);
}

static void enter_kmp_region(int32_t *thread, int32_t *bound, void *region) { enter_region(region); }

// Runs `body` on at most `threads` threads.
static void parallel(const OpenMP *openmp, i64 threads, void (*body)(Thread, void *), void *data) {
    Region region = {openmp, body, data};
    if (threads <= 1) return body((Thread){openmp, 0, 1}, data);
    if (openmp->parallel) return openmp->parallel(enter_region, &region, threads, 0);
    openmp->kmp_push_threads(&location, openmp->kmp_thread(&location), threads);
    openmp->kmp_fork(&location, 1, enter_kmp_region, &region);
}

static void barrier(Thread thread) {
    const OpenMP *openmp = thread.openmp;
    if (thread.count == 1) return;
    if (openmp->parallel) openmp->barrier();
    else openmp->kmp_barrier(&location, openmp->kmp_thread(&location));
}

// Jobs that the threads have taken. It has a cache line to itself.
typedef struct {
    _Alignas(64) i64 taken;
} Counter;

INLINE i64 claim(Counter *jobs) { return __atomic_fetch_add(&jobs->taken, 1, __ATOMIC_RELAXED); }

// This thread's equal share of range(total).
#define FOR_SHARE(i, thread, total)                              \
    for (i64 i = (total) * (thread).index / (thread).count,      \
             i##_stop = (total) * ((thread).index + 1) / (thread).count; i < i##_stop; i++)

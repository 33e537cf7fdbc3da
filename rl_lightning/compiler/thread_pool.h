// Runs a table of kernels, alone or with helper threads.

typedef long long i64;

// A large kernel has this many parts, whatever the number of threads, so that results never depend on it.
enum { PARTS = 8 };
typedef int (*Kernel)(void **pointers, int part);

// Whoever is free claims the next part, so a helper that the system has not scheduled holds nobody up.
struct Pool {
    struct alignas(64) Cell { i64 value; };
    Cell stop, job, finished, claimed[PARTS];  // `claimed` holds the last job in which the part was taken.
    Kernel kernel;
    void **pointers;
};
#define LOAD(cell) __atomic_load_n(&(cell).value, __ATOMIC_ACQUIRE)

#ifdef _WIN32
static void rest(i64) {}
#else
extern "C" int sched_yield(), usleep(unsigned);
static void rest(i64 waits) {
    if (waits > 200000) usleep(100);  // After some milliseconds.
    else if (waits % 64 == 63) sched_yield();
#ifdef __SSE__
    else __builtin_ia32_pause();
#endif
}
#endif

// An optimiser's averages decay into denormal numbers, which some processors take 100 times longer over.
struct FlushDenormals {
#ifdef __SSE__
    unsigned before = __builtin_ia32_stmxcsr();
    FlushDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// Each thread starts at a part of its own, so that the same rows stay in the same core's cache.
static void take_parts(Pool *pool, i64 job, int first) {
    for (int step = 0; step < PARTS; step++) {
        int part = (first + step) % PARTS;
        i64 unclaimed = job - 1, *claim = &pool->claimed[part].value;
        if (__atomic_compare_exchange_n(claim, &unclaimed, job, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
            pool->kernel(pool->pointers, part);
            __atomic_fetch_add(&pool->finished.value, 1, __ATOMIC_RELEASE);
        }
    }
}

extern "C" void help(Pool *pool, int index, int threads) {
    [[maybe_unused]] FlushDenormals flush;
    for (i64 done = 0, waits = 0; !LOAD(pool->stop);) {
        i64 job = LOAD(pool->job);
        if (job == done) {
            rest(waits++);
        } else {
            take_parts(pool, job, index * PARTS / threads);
            done = job, waits = 0;
        }
    }
}

static void share(Pool *pool, Kernel kernel, void **pointers) {
    i64 job = pool->job.value + 1;
    pool->kernel = kernel, pool->pointers = pointers;
    __atomic_store_n(&pool->job.value, job, __ATOMIC_RELEASE);
    take_parts(pool, job, 0);
    for (i64 waits = 0; LOAD(pool->finished) < job * PARTS;) rest(waits++);
}

// A row is a kernel, whether it has parts, the number of its operands, and those: pointers, and then doubles. A
// kernel that has no parts may fail, with non-zero.
static int run_once(void **table, i64 rows, Pool *pool) {
    for (; rows; rows--, table += 3 + (i64)table[2]) {
        Kernel kernel = (Kernel)table[0];
        if (!table[1]) {
            if (kernel(table + 3, 0)) return 1;
        } else if (pool) {
            share(pool, kernel, table + 3);
        } else {
            for (int part = 0; part < PARTS; part++) kernel(table + 3, part);
        }
    }
    return 0;
}

extern "C" int run(void **table, i64 rows, Pool *pool, i64 times) {
    [[maybe_unused]] FlushDenormals flush;
    for (; times; times--)
        if (run_once(table, rows, pool)) return 1;
    return 0;
}

// Kernels for the rounds of a series. Operands that are numbers stand in the place of pointers.
extern "C" int feed(void **p, int) {
    __builtin_memcpy(p[0], (char *)p[1] + (i64)p[2] * *(i64 *)p[3], (i64)p[2]);
    return 0;
}
extern "C" int fail_unless_finite(void **p, int) { return !__builtin_isfinite(*(float *)p[0]); }
extern "C" int count(void **p, int) { return ++*(i64 *)p[0], 0; }

// Where a part of `size` items starts, in whole groups of `unit`.
static inline i64 bound(int part, i64 size, i64 unit) {
    return part == PARTS ? size : size / unit * part / PARTS * unit;
}

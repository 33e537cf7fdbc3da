// Helpers for generated kernels. No standard header is included, which keeps a build near one second.

typedef long long i64;
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// A table row is a kernel, the number of its pointers, and the pointers. A kernel fails with non-zero.
extern "C" int run(void **table, i64 rows) {
    for (; rows; rows--) {
        if (((int (*)(void **))table[0])(table + 2)) return 1;
        table += 2 + (i64)table[1];
    }
    return 0;
}

// Both keep a NaN, as PyTorch's do.
template <class T> INLINE T min_(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T max_(T a, T b) { return (a > b) | (a != a) ? a : b; }

#define FROM_LIBM(name) \
    INLINE float name##_(float x) { return __builtin_##name##f(x); } \
    INLINE double name##_(double x) { return __builtin_##name(x); }
FROM_LIBM(sqrt) FROM_LIBM(log) FROM_LIBM(log1p)
INLINE double exp_(double x) { return __builtin_exp(x); }
INLINE double tanh_(double x) { return __builtin_tanh(x); }

// libm's exp and tanh do not vectorise. These do, and are good to a few units in the last place.
INLINE float power_of_two(int n) {
    int bits = (n + 127) << 23;
    float value;
    __builtin_memcpy(&value, &bits, 4);
    return value;
}

// Writes x as n ln 2 + r with |r| <= ln 2 / 2, and returns exp(r) - 1 from its Taylor series.
INLINE float reduced_expm1(float x, int &n) {
    float finite = x == x ? x : 0.f;
    n = (int)(finite * 1.44269504f + (finite < 0 ? -.5f : .5f));
    float r = x - n * .693145752f - n * 1.42860682e-6f;  // ln 2 in two parts, the first exact in 16 bits
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail));
}

INLINE float exp_(float x) {
    int n;
    float rest = reduced_expm1(x < -87.f ? 0.f : x > 89.f ? 89.f : x, n);
    float value = (rest + 1) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
    return x < -87.f ? 0.f : value;  // Denormal results are slow to make and of no use here.
}

INLINE float tanh_(float x) {
    int n;
    float twice = 2 * __builtin_fabsf(x);
    float rest = reduced_expm1(twice > 20.f ? 20.f : twice, n);
    float expm1 = rest * power_of_two(n) + (power_of_two(n) - 1);
    return __builtin_copysignf(expm1 / (expm1 + 2), x);
}

// A tile of TILE_ROWS by TILE_VECTORS sums has to fit in the registers.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, TILE_VECTORS = 2 };
#else
enum { LANES = 4, TILE_VECTORS = 2 };
#endif
enum { TILE_ROWS = 4 };
typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

// c[M, N] = a[M, K] b[K, N], or += with ADD. The other parameters are strides. The rows of b and c are
// contiguous, and those of b are padded to a multiple of 16.
template <int M, int N, int K, i64 AM, i64 AK, i64 BK, i64 CM, bool ADD> struct Product {
    template <int ROWS, int COLUMNS> INLINE void tile(float *c, const float *a, const float *b) {
        constexpr int VECTORS = (COLUMNS + LANES - 1) / LANES;
        Vector sums[ROWS][VECTORS] = {};
        for (int k = 0; k < K; k++)
            UNROLL for (int row = 0; row < ROWS; row++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sums[row][v] += a[row * AM + k * AK] * ((const Vector *)(b + k * BK))[v];
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                float *target = c + row * CM + v * LANES;
                Vector sum = sums[row][v];
                if (v < COLUMNS / LANES)
                    *(Vector *)target = ADD ? *(Vector *)target + sum : sum;
                else
                    for (int lane = 0; lane < COLUMNS % LANES; lane++)
                        target[lane] = ADD ? target[lane] + sum[lane] : sum[lane];
            }
    }

    template <int COLUMNS> INLINE void strip(float *c, const float *a, const float *b) {
        constexpr int WHOLE = M - M % TILE_ROWS;
        for (int m = 0; m < WHOLE; m += TILE_ROWS) tile<TILE_ROWS, COLUMNS>(c + m * CM, a + m * AM, b);
        if constexpr (WHOLE < M) tile<M - WHOLE, COLUMNS>(c + WHOLE * CM, a + WHOLE * AM, b);
    }

    INLINE void into(float *c, const float *a, const float *b) {
        constexpr int WIDTH = LANES * (int)TILE_VECTORS, WHOLE = N - N % WIDTH;
        if constexpr (WHOLE > 0)
            for (int n = 0; n < WHOLE; n += WIDTH) strip<WIDTH>(c + n, a, b + n);
        if constexpr (WHOLE < N) strip<N - WHOLE>(c + WHOLE, a, b + WHOLE);
    }
};

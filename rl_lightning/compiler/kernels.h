// Helpers for generated kernels. No standard header is included, which keeps a build near one second.

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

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

// c[M, N] = a[M, K] b[K, N], plus the row `bias` with BIAS. The other parameters are strides. The rows of b
// and c are contiguous, and those of b and bias are padded to a multiple of 16.
template <int M, int N, int K, i64 AM, i64 AK, i64 BK, i64 CM, bool BIAS> struct Product {
    typedef const float *In;

    template <int ROWS, int COLUMNS> INLINE void tile(float *c, In a, In b, In bias) {
        constexpr int VECTORS = (COLUMNS + LANES - 1) / LANES;
        Vector sums[ROWS][VECTORS] = {};
        for (int k = 0; k < K; k++)
            UNROLL for (int row = 0; row < ROWS; row++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sums[row][v] += a[row * AM + k * AK] * ((const Vector *)(b + k * BK))[v];
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                float *target = c + row * CM + v * LANES;
                Vector sum = BIAS ? sums[row][v] + ((const Vector *)bias)[v] : sums[row][v];
                if (v < COLUMNS / LANES)
                    *(Vector *)target = sum;
                else
                    for (int lane = 0; lane < COLUMNS % LANES; lane++) target[lane] = sum[lane];
            }
    }

    template <int COLUMNS> INLINE void strip(float *c, In a, In b, In bias, i64 m, i64 end) {
        for (; m + TILE_ROWS <= end; m += TILE_ROWS) tile<TILE_ROWS, COLUMNS>(c + m * CM, a + m * AM, b, bias);
        if constexpr (M % TILE_ROWS)
            if (m < end) tile<M % TILE_ROWS, COLUMNS>(c + m * CM, a + m * AM, b, bias);
    }

    // The rows from `begin`, a multiple of TILE_ROWS, up to `end`.
    INLINE void into(float *c, In a, In b, In bias, i64 begin, i64 end) {
        constexpr int WIDTH = LANES * (int)TILE_VECTORS, WHOLE = N - N % WIDTH;
        if constexpr (WHOLE > 0)
            for (int n = 0; n < WHOLE; n += WIDTH) strip<WIDTH>(c + n, a, b + n, bias + n, begin, end);
        if constexpr (WHOLE < N) strip<N - WHOLE>(c + WHOLE, a, b + WHOLE, bias + WHOLE, begin, end);
    }
};

// Lanes from the first (0) or second (1) halves of two vectors, in turn.
template <int HALF> INLINE Vector interleave(Vector a, Vector b) {
#ifdef __clang__
    Vector mixed;
    UNROLL for (int lane = 0; lane < LANES; lane++) mixed[lane] = (lane % 2 ? b : a)[(HALF * LANES + lane) / 2];
    return mixed;
#else
    int __attribute__((vector_size(LANES * 4))) order = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) order[lane] = lane % 2 * LANES + (HALF * LANES + lane) / 2;
    return __builtin_shuffle(a, b, order);
#endif
}

// to[i * TO + j] = from[j * FROM + i], for j below N and i from `begin` up to `end`.
template <int N, i64 TO, i64 FROM> INLINE void transpose(float *to, const float *from, i64 begin, i64 end) {
    constexpr int WHOLE = N - N % LANES;
    const i64 whole_end = end - (end - begin) % LANES;
    for (i64 i = begin; i < whole_end; i += LANES)
        for (int j = 0; j < WHOLE; j += LANES) {
            Vector rows[LANES], mixed[LANES];
            UNROLL for (int r = 0; r < LANES; r++) rows[r] = *(const Vector *)(from + (j + r) * FROM + i);
            UNROLL for (int round = 1; round < LANES; round *= 2) {
                UNROLL for (int r = 0; r < LANES / 2; r++) {
                    mixed[2 * r] = interleave<0>(rows[r], rows[r + LANES / 2]);
                    mixed[2 * r + 1] = interleave<1>(rows[r], rows[r + LANES / 2]);
                }
                UNROLL for (int r = 0; r < LANES; r++) rows[r] = mixed[r];
            }
            UNROLL for (int r = 0; r < LANES; r++) *(Vector *)(to + (i + r) * TO + j) = rows[r];
        }
    for (i64 i = begin; i < end; i++)
        for (int j = i < whole_end ? WHOLE : 0; j < N; j++) to[i * TO + j] = from[j * FROM + i];
}

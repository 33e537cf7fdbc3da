// Helpers for generated kernels. No standard header is included, which keeps a build near one second.

#define ALWAYS inline __attribute__((always_inline))
#define INLINE static ALWAYS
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

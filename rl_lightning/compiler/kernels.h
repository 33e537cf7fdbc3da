// Helpers for generated kernels. No standard header is included, which keeps a build near one second.

#define ALWAYS inline __attribute__((always_inline))
#define INLINE static ALWAYS
#define UNROLL _Pragma("GCC unroll 16")

INLINE double number(void **word) {
    double value;
    __builtin_memcpy(&value, word, 8);
    return value;
}

// Hides where a value is from, or a product could be fused into a later sum unrounded. `zero` is always 0.
template <class Bits, class T> INLINE T hidden(T value, Bits zero) {
    Bits bits;
    __builtin_memcpy(&bits, &value, sizeof(T));
    bits ^= zero;
    __builtin_memcpy(&value, &bits, sizeof(T));
    return value;
}
template <class T> INLINE T rounded(T value, int) { return value; }
INLINE float rounded(float value, int zero) { return hidden<int>(value, zero); }
INLINE double rounded(double value, int zero) { return hidden<i64>(value, zero); }

// Both keep a NaN, as PyTorch's do.
template <class T> INLINE T min_(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T max_(T a, T b) { return (a > b) | (a != a) ? a : b; }

template <class T> INLINE T abs_(T x) { return x < 0 ? -x : x; }
INLINE float abs_(float x) { return __builtin_fabsf(x); }
INLINE double abs_(double x) { return __builtin_fabs(x); }

#define FROM_LIBM(name) INLINE double name##_(double x) { return __builtin_##name(x); }
FROM_LIBM(log) FROM_LIBM(log1p) FROM_LIBM(exp) FROM_LIBM(tanh)

#define BOTH_FROM_LIBM(name) FROM_LIBM(name) INLINE float name##_(float x) { return __builtin_##name##f(x); }
BOTH_FROM_LIBM(sin) BOTH_FROM_LIBM(cos) BOTH_FROM_LIBM(tan) BOTH_FROM_LIBM(asin) BOTH_FROM_LIBM(acos)
BOTH_FROM_LIBM(atan) BOTH_FROM_LIBM(floor) BOTH_FROM_LIBM(ceil) BOTH_FROM_LIBM(trunc) BOTH_FROM_LIBM(nearbyint)
BOTH_FROM_LIBM(sqrt)
#define OF_TWO_FROM_LIBM(name) \
    INLINE double name##_(double x, double y) { return __builtin_##name(x, y); } \
    INLINE float name##_(float x, float y) { return __builtin_##name##f(x, y); }
OF_TWO_FROM_LIBM(atan2) OF_TWO_FROM_LIBM(fmod)

// Its sign is the divisor's, as in Python.
template <class T> INLINE T remainder_(T x, T y) {
    const T rest = fmod_(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

// libm's exp, tanh and log do not vectorise. These do, and are good to a few units in the last place.
INLINE float power_of_two(int n) {
    int bits = (n + 127) << 23;
    float value;
    __builtin_memcpy(&value, &bits, 4);
    return value;
}

// With `?:`, g++ would split the code that follows into branches, and then not vectorise it.
INLINE float choose(bool condition, float yes, float no) {
    int a, b;
    __builtin_memcpy(&a, &yes, 4), __builtin_memcpy(&b, &no, 4);
    a = (a & -int(condition)) | (b & ~-int(condition));
    __builtin_memcpy(&yes, &a, 4);
    return yes;
}
INLINE double choose(bool condition, double yes, double no) { return condition ? yes : no; }

// From the nearer end, as PyTorch's is, so that a weight of 1 gives `end` itself.
template <class T> INLINE T lerp_(T start, T end, T weight) {
    const bool is_near_start = abs_(weight) < T(.5);
    return choose(is_near_start, start, end) + choose(is_near_start, weight, weight - 1) * (end - start);
}

// Writes x as n ln 2 + r with |r| <= ln 2 / 2, and returns exp(r) - 1 from its Taylor series.
INLINE float reduced_expm1(float x, int &n) {
    n = (int)(choose(x == x, x, 0.f) * 1.44269504f + __builtin_copysignf(.5f, x));
    float r = x - n * .693145752f - n * 1.42860682e-6f;  // ln 2 in two parts, the first exact in 16 bits
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail));
}

INLINE float exp_(float x) {
    int n;
    // Denormal results are slow to make and of no use here.
    float rest = reduced_expm1(choose(x < -87.f, 0.f, choose(x > 89.f, 89.f, x)), n);
    return choose(x < -87.f, 0.f, (rest + 1) * power_of_two(n >> 1) * power_of_two(n - (n >> 1)));
}

// Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits.
INLINE float tanh_(float x) {
    const float size = __builtin_fabsf(x), half = 10.f < size ? 10.f : size, shifted = half * 2.88539008f + 12583039.f;
    const float n = shifted - 12583039.f, r = (half - n * .346572876f - n * 7.1430341e-7f) * 2;  // 2 size - n ln 2
    const float rest = r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
    unsigned bits;
    __builtin_memcpy(&bits, &shifted, 4);
    bits <<= 23;  // The constant holds the exponent's bias too, so this is 2^n.
    float power;
    __builtin_memcpy(&power, &bits, 4);
    const float expm1 = rest * power + (power - 1);
    return __builtin_copysignf(expm1 / (expm1 + 2), x);
}

// Writes x as 2^n m with m within a factor of sqrt 2 of 1. Then log m = 2 atanh(s), with s = (m - 1) / (m + 1).
INLINE float log_(float x) {
    int bits;
    __builtin_memcpy(&bits, &x, 4);
    int n = ((bits & 0x7fffffff) - 0x3f3504f3) >> 23;
    bits = (bits & 0x7fffffff) - n * (1 << 23);
    float m;
    __builtin_memcpy(&m, &bits, 4);
    float f = m - 1, s = f / (m + 1), z = s * s;
    float tail = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
    float value = n * .693145752f + (f - s * (f - tail) + n * 1.42860682e-6f);
    value = x < __builtin_inff() ? value : x;
    value = x < 1.17549435e-38f ? -__builtin_inff() : value;
    return x < 0 ? __builtin_nanf("") : value;
}

// The second term puts back what rounding 1 + x lost.
INLINE float log1p_(float x) {
    float sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return log_(sum) + (lost == lost ? lost : 0.f);
}

template <class T> INLINE T silu_slope(T x) {
    T gate = 1 / (1 + exp_(-x));
    return gate * (1 + x * (1 - gate));
}

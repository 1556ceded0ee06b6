// The primitives of expressions/language.py, for the code that generated.py writes.
#pragma once
#include "tensors.slang"

// Where an expression finds its inputs.
interface IOperands {
    float readFloat(uint index);
    int64_t readInt(uint index);
};

uint64_t bitsOf(float x) { return asuint(x); }
uint64_t bitsOf(int64_t x) { return uint64_t(x); }

float opAdd(float x, float y) { return x + y; }
float opSubtract(float x, float y) { return x - y; }
float opMultiply(float x, float y) { return x * y; }
float opDivide(float x, float y) { return x / y; }
float opAbsolute(float x) { return abs(x); }
float opExp(float x) { return exp(x); }
float opLog(float x) { return x > 0 ? log(x) : x == 0 ? -INFINITY : NAN; }
float opSqrt(float x) { return x >= 0 ? sqrt(x) : NAN; }
float opToFloat16(float x) { return fromF16(toF16(x)).x; }
float opToBfloat16(float x) { return fromBF16(toBF16(x)).x; }
T opWhere<T>(bool condition, T x, T y) { return condition ? x : y; }

int64_t opAdd(int64_t x, int64_t y) { return x + y; }
int64_t opSubtract(int64_t x, int64_t y) { return x - y; }
int64_t opMultiply(int64_t x, int64_t y) { return x * y; }
int64_t opQuotient(int64_t x, int64_t y) { return x / y; }
bool opLess(int64_t x, int64_t y) { return x < y; }
bool opEqual(int64_t x, int64_t y) { return x == y; }
float opToFloat(int64_t x) { return float(x); }

// What fits neither int64 nor uint64 gives 0.
int64_t opToInt(float x) {
    static const float LIMIT = 9223372036854775808.0;
    if (x >= LIMIT && x < 2 * LIMIT) return int64_t(uint64_t(x));
    return abs(x) <= LIMIT ? int64_t(x) : 0;
}

// Whether neither is NaN.
bool ordered(float x, float y) { return max(magnitude(x), magnitude(y)) <= 0x7f800000u; }
bool opEqual(float x, float y) { return ordered(x, y) && x == y; }

#ifdef PORTABLE
#include "portable.slang"
bool opLess(float x, float y) { return ordered(x, y) && x < y; }
float opDecay(float x) { return portableExp2(asfloat(asuint(x) | 0x80000000u)); }
float opReciprocal(float x) { return reciprocal(x); }
float opTidy(float x) { return tidy(x); }
#else
bool opLess(float x, float y) { return x < y; }
float opDecay(float x) { return exp2(-abs(x)); }
float opReciprocal(float x) { return 1 / x; }
#endif

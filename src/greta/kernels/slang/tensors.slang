// Reading and writing tensors of any element type, by device address.
//
// In every kernel, `a` holds the arguments and `t` is the thread's index in its workgroup.
// generated.py declares DType, Rows and Matrices, and `a` from the kernel's struct in ../structs.py
// or structs.py. A name in capitals that no file declares is a preprocessor symbol, which the
// kernel's call of `launch` sets.
#pragma once

#define FOR(i, count) [ForceUnroll] for (uint i = 0; i < (count); i++)

typealias Address = uint64_t;  // 0 for an operand that was left out
typealias Eight = float[8];

static const float INFINITY = asfloat(0x7f800000u);
static const float NAN = asfloat(0x7fc00000u);

bool isFloat(DType type) { return uint(type) <= uint(DType.bf16); }
uint tiles(uint size, uint tile) { return (size + tile - 1) / tile; }
uint64_t wide(uint a, uint b) { return uint64_t(a) * b; }  // a product that cannot overflow

// The bits of |x|, which order NaN above infinity. A compiler may assume that no float is NaN, so
// tests for one look at these.
uint magnitude(float x) { return asuint(x) & 0x7fffffffu; }

#ifdef PORTABLE
// A driver's own conversion may flush denormals.
float fromOneF16(uint half) {
    let size = half & 0x7fff;
    var bits = (size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23);
    if (size < 0x400) bits = asuint(float(size) * 5.9604644775390625e-8);
    return asfloat(bits | half >> 15 << 31);
}

float2 fromF16(uint pair) { return float2(fromOneF16(pair & 0xffff), fromOneF16(pair >> 16)); }
#else
float2 fromF16(uint pair) {
    return spirv_asm { result:$$float2 = OpExtInst glsl450 UnpackHalf2x16 $pair };
}
#endif

float2 fromBF16(uint pair) { return asfloat(uint2(pair << 16, pair & 0xffff0000u)); }

// Both round to nearest even. Vulkan leaves the rounding of its own conversions to the driver.
uint toBF16(float x) {
    let bits = asuint(x);
    return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint toF16(float x) {
    let bits = asuint(x) & 0x7fffffffu;
    uint half = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    if (bits < 0x38800000u) half = asuint(asfloat(bits) + 0.5) & 0x7ff;  // in steps of 2^-24
    if (bits >= 0x477ff000u) half = bits > 0x7f800000u ? 0x7e00 : 0x7c00;
    return half | (asuint(x) >> 31 << 15);
}

uint4 load16(Address address) { return loadAligned<16>((uint4*)address); }

void store16(Address address, uint4 value) { storeAligned<16>((uint4*)address, value); }

float powerOfTwo(int exponent) { return asfloat(uint(127 + exponent) << 23); }

// The exponent e for which peak / 2^e lies in [2^14, 2^15), at the top of fp16's range.
int excessOverHalf(float peak) { return int(asuint(peak) >> 23) - 127 - 14; }

Eight eight(float4 low, float4 high) {
    return { low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w };
}

// The low four of an Eight if `h` is 0, and the high four if it is 1. A function would copy the array.
#define FOUR_OF(x, h) float4(x[4 * h], x[4 * h + 1], x[4 * h + 2], x[4 * h + 3])

Eight eightOf16Bits(uint4 pairs, DType type) {
    Eight values;
    FOR(i, 4) {
        let pair = type == DType.f16 ? fromF16(pairs[i]) : fromBF16(pairs[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
    }
    return values;
}

// sum + a . b, as one chain in ascending order
float chain(Eight a, Eight b, float sum) {
    FOR(i, 8) sum = fma(a[i], b[i], sum);
    return sum;
}

float chain(float4 a, float4 b, float sum) {
    FOR(i, 4) sum = fma(a[i], b[i], sum);
    return sum;
}

// A pointer whose element type may be known only at run time.
struct Elements {
    Address address;
    DType type;

    uint size() {
        switch (type) {
            case DType.i8: case DType.u8: return 1;
            case DType.f32: case DType.i32: case DType.u32: return 4;
            case DType.i64: case DType.u64: return 8;
            default: return 2;
        }
    }

    // The float types.
    Elements from(uint64_t at) { return { address + (at << (type == DType.f32 ? 2 : 1)), type }; }

    float read(uint64_t at) {
        if (type == DType.f32) return ((float*)address)[at];
        let bits = uint(((uint16_t*)address)[at]);
        return type == DType.f16 ? fromF16(bits).x : fromBF16(bits).x;
    }

    void write(uint64_t at, float value) {
        if (type == DType.f32) ((float*)address)[at] = value;
        else ((uint16_t*)address)[at] = uint16_t(type == DType.f16 ? toF16(value) : toBF16(value));
    }

    // Elements from `end` on read as zero. With `aligned`, the host has checked that the eight are
    // 16-byte aligned and all lie before `end`.
    Eight read8(uint at, uint end, bool aligned) {
        Eight values = {};
        let start = from(at).address;
        if (!aligned) {
            FOR(i, 8) if (at + i < end) values[i] = read(at + i);
        } else if (type == DType.f32) {
            values = eight(asfloat(load16(start)), asfloat(load16(start + 16)));
        } else {
            values = eightOf16Bits(load16(start), type);
        }
        return values;
    }

    void write8(uint at, uint end, Eight values, bool aligned) {
        if (aligned && type == DType.f32) {
            FOR(h, 2) {
                let four = FOUR_OF(values, h);
                store16(from(at).address + 16 * h, asuint(four));
            }
        } else if (aligned) {
            uint4 pairs = 0;
            FOR(i, 8) pairs[i / 2] |= (type == DType.f16 ? toF16(values[i]) : toBF16(values[i])) << i % 2 * 16;
            store16(from(at).address, pairs);
        } else {
            FOR(i, 8) if (at + i < end) write(at + i, values[i]);
        }
    }

    // The integer types.
    int64_t integer(uint64_t at) {
        switch (type) {
            case DType.i8: return ((int8_t*)address)[at];
            case DType.i16: return ((int16_t*)address)[at];
            case DType.i32: return ((int*)address)[at];
            case DType.u8: return ((uint8_t*)address)[at];
            case DType.u16: return ((uint16_t*)address)[at];
            case DType.u32: return ((uint*)address)[at];
            default: return ((int64_t*)address)[at];
        }
    }

    void setInteger(uint64_t at, int64_t value) {
        switch (size()) {
            case 1: ((uint8_t*)address)[at] = uint8_t(value); break;
            case 2: ((uint16_t*)address)[at] = uint16_t(value); break;
            case 4: ((uint*)address)[at] = uint(value); break;
            default: ((int64_t*)address)[at] = value; break;
        }
    }
};

Elements floats(Address address) { return { address, DType.f32 }; }
Elements floats(float* address) { return floats(Address(address)); }

extension Rows {
    Elements row(uint index) { return Elements(address, type).from(wide(index, stride)); }
};

extension Matrices {
    float read(uint batch, uint row, uint column) {
        let at = wide(batch, batchStride) + wide(row, rowStride) + wide(column, columnStride);
        return Elements(address, type).read(at);
    }
};

// Decoders of packed weights, in the layout of layouts.row_after_row.
//
// A row is packed in groups of 32 values. A quantised value is `scale * level + offset`, where the
// level is what its code stands for. A block of one or more groups has one scale and offset, which
// each sub-block may multiply by small integers (factors) of its own.
#pragma once
#include "tensors.slang"

static const uint GROUP = 32;
static const uint EIGHTS = GROUP / 8;  // Decoders work on one part, of eight values, at a time.

// Eight values as they are stored. Separating fetch from decode keeps many loads in flight.
struct Raw {
    uint4 first, second;
};

interface IFormat {
    static bool isHalf() { return false; }  // whether Raw.first is eight fp16 values already
    static bool isQuantised() { return false; }
    static uint rowBytes(uint groups);
    static Raw fetch(Address row, uint groups, uint group, uint part);
    // For a thread that takes every part of the group, and so can use wider loads.
    static Raw fetchOfAll(Address row, uint groups, uint group, uint part) { return fetch(row, groups, group, part); }
    static Eight decode(Raw raw, uint part);
    static Eight decodeTimes(Raw raw, uint part, float powerOfTwo) {
        var values = decode(raw, part);
        FOR(i, 8) values[i] *= powerOfTwo;
        return values;
    }
    static float dot(Raw raw, uint part, Eight x, float sum) { return chain(decode(raw, part), x, sum); }
};

struct f32 : IFormat {
    static uint rowBytes(uint groups) { return 4 * GROUP * groups; }
    static Raw fetch(Address row, uint groups, uint group, uint part) {
        let at = row + 32 * (group * EIGHTS + part);
        return { load16(at), load16(at + 16) };
    }
    static Eight decode(Raw raw, uint part) { return eight(asfloat(raw.first), asfloat(raw.second)); }
};

struct SixteenBits<let TYPE : DType> : IFormat {
    static override bool isHalf() { return TYPE == DType.f16; }
    static uint rowBytes(uint groups) { return 2 * GROUP * groups; }
    static Raw fetch(Address row, uint groups, uint group, uint part) {
        return { load16(row + 16 * (group * EIGHTS + part)), uint4(0) };
    }
    static Eight decode(Raw raw, uint part) { return eightOf16Bits(raw.first, TYPE); }
};

typealias f16 = SixteenBits<DType.f16>;
typealias bf16 = SixteenBits<DType.bf16>;

#ifdef LOW_BITS
// Any quantised format. The symbols are the fields of intents.formats.Format.
//
// Raw.first is two words of each plane, and Raw.second the scales and the factors.
struct quantised : IFormat {
    static const uint CODE_BYTES = 4 * (LOW_BITS + HIGH_BITS);  // of a group
    static const uint FACTOR_BYTES = FACTOR_WIDTH > 0 ? 2 : 0;
    static const uint SCALES = OFFSETS ? 2 : 1;  // of a block
    static const bool F32_SCALES = DType.SCALE_TYPE == DType.f32;
    static const uint SCALE_BYTES = OFFSETS || F32_SCALES ? 4 : 2;

    static override bool isQuantised() { return true; }

    // The groups of a row as it is stored: padded to whole blocks.
    static uint padded(uint groups) { return tiles(groups, BLOCK / GROUP) * (BLOCK / GROUP); }

    static uint rowBytes(uint groups) {
        let scaleBytes = SCALE_BYTES * tiles(groups, BLOCK / GROUP);
        return tiles((CODE_BYTES + FACTOR_BYTES) * padded(groups) + scaleBytes, 16) * 16;
    }

    static uint2 fetchPlane(Address plane, uint bits, uint group, uint part) {
        if (bits == 0) return 0;
        if (bits == 1) return ((uint*)plane)[group];
        return loadAligned<8>((uint2*)(plane + 4 * (group * bits + 2 * part % bits)));
    }

    static Raw fetch(Address row, uint groups, uint group, uint part) {
        groups = padded(groups);
        let low = fetchPlane(row, LOW_BITS, group, part);
        let high = fetchPlane(row + 4 * LOW_BITS * groups, HIGH_BITS, group, part);
        let block = group / (BLOCK / GROUP);
        let scalesAt = row + (CODE_BYTES + FACTOR_BYTES) * groups;
        // These loads sign-extend, as the upper halves are unused: to zero-extend, NVIDIA's driver
        // would wait for the load.
        uint scales = uint(int(((int16_t*)scalesAt)[block])), factors = 0;
        if (SCALE_BYTES == 4) scales = ((uint*)scalesAt)[block];
        if (FACTOR_WIDTH > 0) factors = uint(int(((int16_t*)(row + CODE_BYTES * groups))[group]));
        return { uint4(low, high), uint4(scales, factors, 0, 0) };
    }

    static override Raw fetchOfAll(Address row, uint groups, uint group, uint part) {
        var raw = fetch(row, groups, group, part);
        if (LOW_BITS >= 4) {
            let at = 2 * part % LOW_BITS;
            let words = load16(row + 4 * LOW_BITS * group + 16 * (at / 4));
            raw.first.xy = at % 4 == 0 ? words.xy : words.zw;
        }
        return raw;
    }

    // One plane's bits of the part's eight codes, spread to one code per byte.
    static uint2 spread(uint2 words, uint bits, uint part) {
        if (bits == 0) return 0;
        let shifts = (2 * part + uint2(0, 1)) / bits * bits;
        return words >> shifts & 0x01010101u * ((1u << bits) - 1);
    }

    static int field(uint word, uint index, uint width, bool isSigned) {
        let onTop = word << (32 - width * (index + 1));
        return isSigned ? int(onTop) >> (32 - width) : int(onTop >> (32 - width));
    }

    // Shifted into a float16's fields, an FP8 byte reads as 2^-8 times its value.
    static float e4m3(int signedByte) { return fromF16(uint(signedByte) << 7 & 0xbf80).x * 256; }

    // The unscaled values: small integers, or FP8 numbers. ZERO is not subtracted here, but folded
    // into the offset.
    static Eight levels(Raw raw, uint part) {
        let high = spread(raw.first.zw, HIGH_BITS, part);
        let codes = spread(raw.first.xy, LOW_BITS, part) | high << LOW_BITS;
        Eight values;
        FOR(i, 8) {
            var level = field(codes[i / 4], i % 4, 8, LOW_BITS == 8);
#ifdef TABLE
            let table = uint4(TABLE);
            let pair = select(level < 8, table.xy, table.zw);
            level = field((level & 4) == 0 ? pair.x : pair.y, level & 3, 8, true);
#endif
            values[i] = E4M3_CODES != 0 ? e4m3(level) : float(level);
        }
        return values;
    }

    static float2 scaleAndOffset(Raw raw, uint part) {
        var both = DType.SCALE_TYPE == DType.f16 ? fromF16(raw.second.x) : fromBF16(raw.second.x);
        if (F32_SCALES) {  // With offsets, the lowest bits are a zero point.
            both.x = asfloat(OFFSETS ? raw.second.x & ~15u : raw.second.x);
            both.y = -(both.x * float(raw.second.x & 15));
        }
#if FACTOR_WIDTH > 0
        let first = 8 * part / SUB_BLOCK * SCALES;
        FOR(i, SCALES) {
            let factor = field(raw.second.y, first + i, FACTOR_WIDTH, !OFFSETS);
            both[i] *= E4M3_FACTORS != 0 ? e4m3(factor) : float(factor);
        }
#endif
        return float2(both.x, OFFSETS ? both.y : -ZERO * both.x);
    }

    static Eight decode(Raw raw, uint part) { return scaled(raw, part, scaleAndOffset(raw, part)); }

    static override Eight decodeTimes(Raw raw, uint part, float powerOfTwo) {
        return scaled(raw, part, scaleAndOffset(raw, part) * powerOfTwo);
    }

    static Eight scaled(Raw raw, uint part, float2 by) {
        var values = levels(raw, part);
        FOR(i, 8) values[i] = OFFSETS || ZERO != 0 ? fma(values[i], by.x, by.y) : values[i] * by.x;
        return values;
    }

    // The scale and offset are applied once per eight values. All weight rows share the sum of x.
    static override float dot(Raw raw, uint part, Eight x, float sum) {
        let by = scaleAndOffset(raw, part);
        if (OFFSETS || ZERO != 0) {
            sum = fma(by.y, x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7], sum);
        }
        return fma(by.x, chain(levels(raw, part), x, 0), sum);
    }
};
#endif

// The addresses of a matrix's rows. An index past the end gives the last row, whose result is then
// discarded.
interface IRows {
    Address row(uint index);
};

// The rows of a weight. With a `twin` (the up weight), the two are interleaved: even rows come from
// `own` and odd rows from `twin`.
struct Packed<Format : IFormat> : IRows {
    Address own, twin;
    uint rows, groups;  // of each

    Address row(uint index) {
        let base = twin != 0 && index % 2 == 1 ? twin : own;
        return base + wide(min(twin != 0 ? index / 2 : index, rows - 1), Format.rowBytes(groups));
    }

    Eight read(uint index, uint k) {
        let part = k / 8 % EIGHTS;
        return Format.decode(Format.fetch(row(index), groups, k / GROUP, part), part);
    }
};

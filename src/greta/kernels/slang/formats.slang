// Decoders of packed weights, in the layout of layouts.row_after_row.
#pragma once
#include "tensors.slang"

static const uint GROUP = 32;

// Eight values as they are stored. Fetching apart from decoding keeps many loads in flight.
struct Raw {
    uint4 first, second;
};

interface IFormat {
    static bool isHalf() { return false; }  // whether Raw.first is eight fp16 values already
    static uint rowBytes(uint groups);
    static Raw fetch(Address row, uint k, uint groups);  // k is a multiple of 8
    static Eight decode(Raw raw);
    static float dot(Raw raw, Eight x, float sum) { return chain(decode(raw), x, sum); }
};

struct f32 : IFormat {
    static uint rowBytes(uint groups) { return 4 * GROUP * groups; }
    static Raw fetch(Address row, uint k, uint groups) {
        return { load16(row + 4 * k), load16(row + 4 * k + 16) };
    }
    static Eight decode(Raw raw) { return eight(asfloat(raw.first), asfloat(raw.second)); }
};

struct SixteenBits<let TYPE : DType> : IFormat {
    static override bool isHalf() { return TYPE == DType.f16; }
    static uint rowBytes(uint groups) { return 2 * GROUP * groups; }
    static Raw fetch(Address row, uint k, uint groups) { return { load16(row + 2 * k), uint4(0) }; }
    static Eight decode(Raw raw) { return eightOf16Bits(raw.first, TYPE); }
};

typealias f16 = SixteenBits<DType.f16>;
typealias bf16 = SixteenBits<DType.bf16>;

#ifdef LOW_BITS
// Any quantised format. The symbols are the fields of intents.formats.Format.
//
// Raw.first is two words of each plane, and Raw.second the scales, the factors and k.
struct quantised : IFormat {
    static const uint CODE_BYTES = 4 * (LOW_BITS + HIGH_BITS);  // of a group
    static const uint FACTOR_BYTES = FACTOR_WIDTH > 0 ? 2 : 0;
    static const uint SCALES = OFFSETS ? 2 : 1;  // of a block

    static uint rowBytes(uint groups) {
        let scaleBytes = 2 * SCALES * (groups / (BLOCK / GROUP));
        return tiles((CODE_BYTES + FACTOR_BYTES) * groups + scaleBytes, 16) * 16;
    }

    static uint2 fetchPlane(Address plane, uint bits, uint k) {
        if (bits == 0) return 0;
        if (bits == 1) return ((uint*)plane)[k / GROUP];
        return loadAligned<8>((uint2*)(plane + (k / GROUP * 4 * bits + k % (4 * bits))));
    }

    static Raw fetch(Address row, uint k, uint groups) {
        let low = fetchPlane(row, LOW_BITS, k);
        let high = fetchPlane(row + 4 * LOW_BITS * groups, HIGH_BITS, k);
        let scalesAt = row + (CODE_BYTES + FACTOR_BYTES) * groups;
        uint scales = ((uint16_t*)scalesAt)[k / BLOCK], factors = 0;
        if (OFFSETS) scales = ((uint*)scalesAt)[k / BLOCK];
        if (FACTOR_WIDTH > 0) factors = ((uint16_t*)(row + CODE_BYTES * groups))[k / GROUP];
        return { uint4(low, high), uint4(scales, factors, k % GROUP, 0) };
    }

    // A plane's bits of codes k to k + 7, one in each byte.
    static uint2 spread(uint2 words, uint bits, uint k) {
        if (bits == 0) return 0;
        let shifts = bits == 1 ? uint2(k / 4, k / 4 + 1) : uint2(k / (4 * bits) * bits);
        return words >> shifts & 0x01010101u * ((1u << bits) - 1);
    }

    static int field(uint word, uint index, uint width, bool isSigned) {
        let onTop = word << (32 - width * (index + 1));
        return isSigned ? int(onTop) >> (32 - width) : int(onTop >> (32 - width));
    }

    // The small integers. ZERO is left to the offset.
    static Eight levels(Raw raw) {
        let k = raw.second.z;
        let codes = spread(raw.first.xy, LOW_BITS, k) | spread(raw.first.zw, HIGH_BITS, k) << LOW_BITS;
        Eight values;
        FOR(i, 8) {
            var level = field(codes[i / 4], i % 4, 8, LOW_BITS == 8);
#ifdef TABLE
            let table = uint4(TABLE);
            let pair = select(level < 8, table.xy, table.zw);
            level = field((level & 4) == 0 ? pair.x : pair.y, level & 3, 8, true);
#endif
            values[i] = float(level);
        }
        return values;
    }

    static float2 scaleAndOffset(Raw raw) {
        var both = fromF16(raw.second.x);
#if FACTOR_WIDTH > 0
        let first = raw.second.z / SHARE * SCALES;
        FOR(i, SCALES) both[i] *= float(field(raw.second.y, first + i, FACTOR_WIDTH, !OFFSETS));
#endif
        return float2(both.x, OFFSETS ? both.y : -ZERO * both.x);
    }

    static Eight decode(Raw raw) {
        let by = scaleAndOffset(raw);
        var values = levels(raw);
        FOR(i, 8) values[i] = OFFSETS || ZERO != 0 ? fma(values[i], by.x, by.y) : values[i] * by.x;
        return values;
    }

    // The scale and the offset apply once to the eight. Weight rows share x's sum.
    static override float dot(Raw raw, Eight x, float sum) {
        let by = scaleAndOffset(raw);
        if (OFFSETS || ZERO != 0) {
            sum = fma(by.y, x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7], sum);
        }
        return fma(by.x, chain(levels(raw), x, 0), sum);
    }
};
#endif

// Where a matrix's rows start. One past the end repeats the last, for a result that nobody stores.
interface IRows {
    Address row(uint index);
};

// The rows of a weight. With a twin, the two take turns: row 2i is its own and 2i + 1 the twin's.
struct Packed<Format : IFormat> : IRows {
    Address own, twin;
    uint rows, groups;  // of each

    Address row(uint index) {
        let base = twin != 0 && index % 2 == 1 ? twin : own;
        return base + wide(min(twin != 0 ? index / 2 : index, rows - 1), Format.rowBytes(groups));
    }
};

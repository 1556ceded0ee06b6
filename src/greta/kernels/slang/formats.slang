// Decoders of packed weights. A weight is row after row, each padded with zeros to whole groups.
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

// A row's bytes, then its groups' scales as halves, padded to 16 bytes.
struct q8_0 : IFormat {
    static uint rowBytes(uint groups) { return GROUP * groups + tiles(groups, 8) * 16; }
    static Raw fetch(Address row, uint k, uint groups) {
        let scale = ((uint16_t*)(row + GROUP * groups))[k / GROUP];
        return { uint4(loadAligned<8>((uint2*)(row + k)), scale, 0), uint4(0) };
    }
    static Eight decode(Raw raw) {
        let scale = fromF16(raw.first.z).x;
        Eight values;
        FOR(i, 8) values[i] = float(int(raw.first[i / 4] << (24 - 8 * (i % 4))) >> 24) * scale;
        return values;
    }
};

// The rows of a weight. With a twin, the two take turns: row 2i is its own and 2i + 1 the twin's.
struct Packed<Format : IFormat> {
    Address own, twin;
    uint rows, groups;  // of each

    // A row past the end repeats the last, for a result that nobody stores.
    Address row(uint index) {
        let base = twin != 0 && index % 2 == 1 ? twin : own;
        return base + wide(min(twin != 0 ? index / 2 : index, rows - 1), Format.rowBytes(groups));
    }
};

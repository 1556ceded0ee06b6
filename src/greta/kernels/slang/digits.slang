// Activations quantised to 8 or 16 bits, in the form that packed int8 dot products take.
#pragma once
#include "formats.slang"

// A value is DIGITS signed bytes (base-256 digits), the most significant first. LARGEST has 127 in
// every digit.
static const float LARGEST = DIGITS == 1 ? 127 : 127 * 257;

// The dot product of four signed bytes. The accumulating instruction saturates, which is slow on
// NVIDIA's driver.
int dot4(uint a, uint b) {
    return spirv_asm {
        OpCapability DotProduct;
        OpCapability DotProductInput4x8BitPacked;
        OpExtension "SPV_KHR_integer_dot_product";
        result:$$int = OpSDot $a $b 0
    };
}

// One group (32 values) of a row of x. A value is its integer times the scale `step`.
struct Digits {
    static const uint VECTORS = 2 * DIGITS + 1;

    uint4 vectors[VECTORS];  // two for each digit, then the four floats below

    uint word(uint digit, uint index) { return vectors[2 * digit + index / 4][index % 4]; }
    float step() { return asfloat(vectors[VECTORS - 1].x); }
    float sum() { return asfloat(vectors[VECTORS - 1].y); }
    float halfSum(uint which) { return asfloat(vectors[VECTORS - 1][2 + which]); }

    // A staged row has vector 0 of every group, then vector 1 and so on, so that threads with
    // neighbouring groups read neighbouring bytes.
    static Address locate(Address staged, uint row, uint groups, uint group, uint vector) {
        return staged + wide(row, 16 * VECTORS * groups) + 16 * (vector * groups + group);
    }

    static Digits load(Address staged, uint row, uint groups, uint group) {
        Digits x;
        FOR(i, VECTORS) x.vectors[i] = load16(locate(staged, row, groups, group, i));
        return x;
    }
};

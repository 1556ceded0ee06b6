// Converts rows to fp16 operands for the matrix units, after RMSNorm if there is a `norm` weight.
//
// Real activations exceed fp16's range, so each row is scaled by a power of two that brings its
// peak just under 2^15, and the factor that undoes this is kept. A workgroup takes a row.
// X_TYPE is x's type, and with ALIGNED its rows can be read 16 bytes at a time.
#include "formats.slang"
#include "reduce.slang"

Eight read(uint batch, uint row, uint k) {
    Eight values = {};
    if (ALIGNED && k < a.depth) {
        let start = wide(batch, a.x.batchStride) + wide(row, a.x.rowStride);
        values = Elements(a.x.address, DType(X_TYPE)).from(start).read8(k, a.depth, true);
    } else if (!ALIGNED) {
        FOR(i, 8) if (k + i < a.depth) values[i] = a.x.read(batch, row, k + i);
    }
    return values;
}

Eight withGains(Eight values, uint k) {
    if (a.norm != nullptr && k < a.depth) {
        let gains = floats(a.norm).read8(k, a.depth, ALIGNED);
        FOR(i, 8) values[i] *= gains[i];
    }
    return values;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let batch = workgroup / a.rows;
    let row = workgroup % a.rows;
    float squares = 0, peak = 0;
    for (uint k = 8 * t; k < a.depth; k += 8 * THREADS) {
        let values = read(batch, row, k);
        squares = chain(values, values, squares);
        let scaled = withGains(values, k);
        FOR(i, 8) peak = max(peak, abs(scaled[i]));
    }
    let exponent = clamp(excessOverHalf(groupMax(peak, t)), -100, 113);
    var factor = powerOfTwo(exponent);
    if (a.norm != nullptr) factor *= rsqrt(groupSum(squares, t) / a.depth + a.eps);
    if (t == 0) a.scales[workgroup] = factor;

    let padded = tiles(a.depth, GROUP) * GROUP;
    let fit = powerOfTwo(-exponent);
    for (uint k = 8 * t; k < padded; k += 8 * THREADS) {
        let values = withGains(read(batch, row, k), k);
        uint4 pairs;
        FOR(i, 4) pairs[i] = toF16(values[2 * i] * fit) | toF16(values[2 * i + 1] * fit) << 16;
        store16(a.halves + 2 * (wide(workgroup, padded) + k), pairs);
    }
}

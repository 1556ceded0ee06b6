// Norms. A workgroup takes a row, and each thread every THREADS-th run of eight elements.
//
// X_TYPE and OUT_TYPE are the rows' types. With ALIGNED, they can be read 16 bytes at a time.
#include "reduce.slang"

static const uint BATCH = 2;  // runs whose loads are in flight together

#define EACH_RUN(k) \
    [loop] for (uint start = 8 * t; start < a.dim; start += 8 * BATCH * THREADS) \
        [ForceUnroll] for (uint run = 0, k = start; run < BATCH; run++, k += 8 * THREADS)

// Eight values minus `mean`, with zeros past the end of the row.
Eight read(Elements x, uint k, float mean) {
    var values = x.read8(ALIGNED ? min(k, a.dim - 8) : k, a.dim, ALIGNED);
    FOR(i, 8) values[i] = (ALIGNED ? k : k + i) < a.dim ? values[i] - mean : 0;
    return values;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let x = Rows(a.x.address, DType(X_TYPE), a.x.stride).row(id.x + a.firstWorkgroup);
    let out = Rows(a.out.address, DType(OUT_TYPE), a.out.stride).row(id.x + a.firstWorkgroup);
    float mean = 0, squares = 0;
    if (a.centre != 0) {
        EACH_RUN(k) {
            let values = read(x, k, 0);
            FOR(i, 8) mean += values[i];
        }
        mean = groupSum(mean, t) / a.dim;
    }
    EACH_RUN(k) {
        let values = read(x, k, mean);
        squares = chain(values, values, squares);
    }
    let inverseRms = rsqrt(groupSum(squares, t) / a.dim + a.eps);
    EACH_RUN(k) if (k < a.dim) {
        var values = read(x, k, mean);
        FOR(i, 8) values[i] *= inverseRms;
        if (a.weight != nullptr) {
            let gains = read(floats(a.weight), k, 0);
            FOR(i, 8) values[i] *= gains[i];
        }
        if (a.bias != nullptr) {
            let biases = read(floats(a.bias), k, 0);
            FOR(i, 8) values[i] += biases[i];
        }
        out.write8(k, a.dim, values, ALIGNED);
    }
}

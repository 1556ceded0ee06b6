// The gated delta rule, one chunk after another. A workgroup takes a strip of a sequence's state.
//
// CHUNK equals PARTS, so each of the threads that share a column also handles one token: it loads
// that token's inputs, reduces its products with the state, and writes its result.
#include "delta.slang"

static const uint PIECE = DEPTH < 4 ? DEPTH : 4, PIECES = KEY_DIM / PIECE;
typealias Piece = vector<float, PIECE>;

groupshared Piece keys[CHUNK][PIECES], queries[CHUNK][PIECES];
groupshared float coefficients[COEFFICIENTS];
groupshared float2 products[CHUNK][PARTS][COLUMNS];  // k @ S and q @ S
groupshared float residuals[CHUNK][COLUMNS];

// A thread's part of a chunk, prefetched while the previous chunk is processed. A branch would
// make the compiler wait for the loads, so a missing token loads place 0 and is discarded later.
struct Prefetched {
    int place;
    Piece key, query;
    float value, coefficient;

    __init(Strip strip, Head head, int token, float* ofChunk, uint t) {
        place = token;
        let from = uint(max(token, 0));
        FOR(d, PIECE) {
            key[d] = head.keys.at(from)[strip.lane % PIECES * PIECE + d];
            query[d] = head.queries.at(from)[strip.lane % PIECES * PIECE + d];
        }
        value = head.values.at(from)[strip.column % VALUE_DIM];
        coefficient = ofChunk[min(t, COEFFICIENTS - 1)];
    }
};

void multiply(Strip strip) {
    for (uint i = 0; i < CHUNK; i++) {
        float2 product = 0;
        FOR(p, DEPTH / PIECE) {
            let at = strip.part * (DEPTH / PIECE) + p;
            let key = keys[i][at];
            let query = queries[i][at];
            FOR(d, PIECE) product = fma(float2(key[d], query[d]), float2(strip.state[p * PIECE + d]), product);
        }
        products[i][strip.part][strip.lane] = product;
    }
}

// Forward substitution, repeated by each of a column's threads. It adds each token's update to the
// state, and to the result of this thread's token.
float substitute(inout Strip strip, float result) {
    FOR(d, DEPTH) strip.state[d] *= coefficients[DECAY];
    float updates[CHUNK];
    FOR(i, CHUNK) {
        var update = residuals[i][strip.lane];
        FOR(j, CHUNK) if (j < i) update = fma(-coefficients[SOLVE + i * CHUNK + j], updates[j], update);
        updates[i] = update;
        result = fma(coefficients[MIX + strip.part * CHUNK + i], update, result);
        update *= coefficients[WRITE + i];
        FOR(p, DEPTH / PIECE) {
            let key = keys[i][strip.part * (DEPTH / PIECE) + p];
            FOR(d, PIECE) strip.state[p * PIECE + d] = fma(key[d], update, strip.state[p * PIECE + d]);
        }
    }
    return result;
}

[shader("compute")][numthreads(PARTS * COLUMNS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    var strip = Strip(id.x + a.firstWorkgroup, t);
    let sequence = Sequence(strip.sequence);
    if (sequence.isEmpty()) return;
    if (a.owners[2 * sequence.firstRow] != strip.sequence) return;  // The offsets do not ascend.
    let first = sequence.firstRow * chunksOfRow();
    let end = first + tiles(a.owners[2 * sequence.firstRow + 1], CHUNK);
    let head = Head(strip.head);
    let token = strip.part;
    let places = a.order + token;
    let ofHead = coefficientsOf(strip.head);

    strip.resume(sequence);
    var next = Prefetched(strip, head, places[first * CHUNK], ofHead.at(first), t);
    var nextPlace = places[(first + 1 < end ? first + 1 : first) * CHUNK];
    for (uint chunk = first; chunk < end; chunk++) {
        let place = next.place;
        let value = place < 0 ? 0 : next.value;
        if (strip.lane < PIECES) {
            keys[token][strip.lane] = place < 0 ? Piece(0) : next.key;
            queries[token][strip.lane] = next.query;
        }
        if (t < COEFFICIENTS) coefficients[t] = next.coefficient;
        next = Prefetched(strip, head, nextPlace, ofHead.at(min(chunk + 1, end - 1)), t);
        nextPlace = places[min(chunk + 2, end - 1) * CHUNK];
        GroupMemoryBarrierWithGroupSync();

        multiply(strip);
        GroupMemoryBarrierWithGroupSync();

        float2 product = 0;
        FOR(part, PARTS) product += products[token][part][strip.lane];
        residuals[token][strip.lane] = coefficients[BETA + token] * value - coefficients[RECALL + token] * product.x;
        GroupMemoryBarrierWithGroupSync();

        let result = substitute(strip, coefficients[READ + token] * product.y);
        if (place >= 0 && strip.exists()) head.results.at(place)[strip.column] = result;
        GroupMemoryBarrierWithGroupSync();
    }
    strip.keep(slotAfter(sequence.endRow - 1));
}

// The gated delta rule, one token after another. A workgroup takes a strip of a sequence's state.
#include "delta.slang"

groupshared float2 vectors[KEY_DIM];          // k and q
groupshared float2 products[PARTS][COLUMNS];  // k @ S and q @ S
groupshared float4 overlaps[PARTS];           // k @ k, q @ q and q @ k

[shader("compute")][numthreads(PARTS * COLUMNS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    var strip = Strip(id.x + a.firstWorkgroup, t);
    let head = Head(strip.head);
    let writes = strip.part == 0 && strip.exists();
    if (writes && a.positions[strip.sequence] < 0) head.results.at(strip.sequence)[strip.column] = 0;
    let sequence = Sequence(strip.sequence);
    if (sequence.isEmpty()) return;

    strip.resume(sequence);
    for (uint place = sequence.firstRow; place < sequence.endRow; place++) {
        let slot = slotAfter(place);
        if (a.positions[place] < 0) {
            strip.keep(slot);
            continue;
        }
        let mine = float2(head.keys.at(place)[t % KEY_DIM], head.queries.at(place)[t % KEY_DIM]);
        let value = head.values.at(place)[strip.column % VALUE_DIM];
        let decay = head.decay(place);
        let beta = head.beta(place);
        if (t < KEY_DIM) vectors[t] = mine;
        GroupMemoryBarrierWithGroupSync();

        float key[DEPTH];
        float2 product = 0;
        float3 overlap = 0;
        FOR(d, DEPTH) {
            let both = vectors[strip.part * DEPTH + d];
            key[d] = both.x;
            product = fma(both, float2(strip.state[d]), product);
            overlap = fma(both.xyy, both.xyx, overlap);
        }
        products[strip.part][strip.lane] = product;
        if (strip.lane == 0) overlaps[strip.part] = float4(overlap, 0);
        GroupMemoryBarrierWithGroupSync();

        product = 0;
        overlap = 0;
        FOR(part, PARTS) {
            product += products[part][strip.lane];
            overlap += overlaps[part].xyz;
        }
        let keyScale = inverseLength(overlap.x);
        let queryScale = inverseLength(overlap.y) * QUERY_SCALE;
        let update = keyScale * beta * (value - decay * keyScale * product.x);
        if (writes) head.results.at(place)[strip.column] = queryScale * fma(overlap.z, update, decay * product.y);
        FOR(d, DEPTH) strip.state[d] = fma(key[d], update, decay * strip.state[d]);
        strip.keep(slot);
    }
}

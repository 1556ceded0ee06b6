// Attention for decoding, split along the keys (split-KV): block i goes to split i mod SPLITS.
//
// A workgroup takes every `a.spread`-th split, for HEADS query heads that share a KV head and its
// loads. For each head and split, `out` gets DIM weighted sums, the sum of the weights and the
// maximum score, as floats, for attention_merge.slang. With AHEAD, the next block is prefetched.
#include "keys.slang"

static const uint EIGHTS = (DIM + 7) / 8;
// A thread takes eight dimensions of TURNS keys.
static const uint TURNS = 4, SLOTS = BLOCK / TURNS;
static const uint THREADS = SLOTS * EIGHTS > 128 ? SLOTS * EIGHTS : 128;

// `scratch` holds partial q.k dot products during the loop, and each slot's accumulators after it.
static const uint PARTS = HEADS * BLOCK * (EIGHTS + 1), SUMS = HEADS * SLOTS * (8 * EIGHTS + 1);
groupshared float scratch[PARTS > SUMS ? PARTS : SUMS];
groupshared float scores[HEADS][BLOCK];

struct Block {
    Loaded keys[TURNS], values[TURNS];
    uint unmapped;  // bit i is set if key i is on an invalid page
};

// The pages of a thread's keys in one block.
struct BlockKeys {
    Key keys[TURNS];

    __init(uint batch, uint first, Range visible) {
        FOR(i, TURNS) keys[i] = Key(batch, int(first + i * SLOTS), visible);
    }

    Block load(uint kvHead, uint d) {
        Block block;
        block.unmapped = 0;
        FOR(i, TURNS) {
            block.keys[i] = keys[i].load(Pool.keys, kvHead, d);
            block.values[i] = keys[i].load(Pool.values, kvHead, d);
            block.unmapped |= uint(!keys[i].mapped()) << i;
        }
        return block;
    }
};

// Processes the split whose first key is `first`.
void attend(uint row, uint kvHead, uint firstHead, Range visible, uint first, uint t) {
    let sharing = a.heads / a.kvHeads;
    let batch = row / a.tokens;
    let split = first / BLOCK % SPLITS;
    let busy = t < SLOTS * EIGHTS;
    let slot = min(t / EIGHTS, SLOTS - 1);
    let part = t % EIGHTS;
    var located = BlockKeys(batch, first + slot, visible);
    Eight q[HEADS];
    FOR(h, HEADS) q[h] = query(batch, kvHead * sharing + min(firstHead + h, sharing - 1), row % a.tokens, 8 * part);
    Block next = {};
    if (AHEAD) {
        next = located.load(kvHead, 8 * part);
        located = BlockKeys(batch, first + SPLITS * BLOCK + slot, visible);
    }

    // Each slot (the threads that share TURNS keys of a block) runs its own online softmax, so the
    // loop needs no reduction over the keys.
    Eight sums[HEADS] = {};
    float totals[HEADS] = {}, peaks[HEADS];
    FOR(h, HEADS) peaks[h] = UNSEEN;
    for (; first < visible.end; first += SPLITS * BLOCK) {
        let block = next;
        if (AHEAD && first + SPLITS * BLOCK < visible.end) next = located.load(kvHead, 8 * part);
        located = BlockKeys(batch, first + (AHEAD ? 2 * SPLITS * BLOCK : 0) + slot, visible);

        FOR(i, TURNS) {
            let key = (AHEAD ? block.keys[i] : located.keys[i].load(Pool.keys, kvHead, 8 * part)).values();
            let start = (AHEAD ? (block.unmapped >> i & 1) != 0 : !located.keys[i].mapped()) ? NAN : 0;
            FOR(h, HEADS) if (busy) scratch[(h * BLOCK + slot + i * SLOTS) * (EIGHTS + 1) + part] = chain(q[h], key, start);
        }
        GroupMemoryBarrierWithGroupSync();
        for (uint at = t; at < HEADS * BLOCK; at += THREADS) {
            float score = 0;
            FOR(i, EIGHTS) score += scratch[at * (EIGHTS + 1) + i];
            let key = first + at % BLOCK;
            let head = kvHead * sharing + min(firstHead + at / BLOCK, sharing - 1);
            scores[at / BLOCK][at % BLOCK] = visible.holds(key) ? adjusted(score, batch, head, row % a.tokens, key) : UNSEEN;
        }
        GroupMemoryBarrierWithGroupSync();

        float weights[HEADS][TURNS];
        FOR(h, HEADS) {
            var higher = peaks[h];
            FOR(i, TURNS) higher = max(higher, weights[h][i] = scores[h][slot + i * SLOTS]);
            let rescale = weightOf(peaks[h], higher);
            peaks[h] = higher;
            totals[h] *= rescale;
            FOR(d, 8) sums[h][d] *= rescale;
            FOR(i, TURNS) totals[h] += weights[h][i] = weightOf(weights[h][i], higher);
        }
        FOR(i, TURNS) {
            let value = (AHEAD ? block.values[i] : located.keys[i].load(Pool.values, kvHead, 8 * part)).values();
            FOR(h, HEADS) FOR(d, 8) sums[h][d] = fma(weights[h][i], value[d], sums[h][d]);
        }
    }

    GroupMemoryBarrierWithGroupSync();
    if (busy && part == 0) FOR(h, HEADS) scores[h][slot] = peaks[h];
    GroupMemoryBarrierWithGroupSync();
    FOR(h, HEADS) {
        var peak = UNSEEN;
        FOR(s, SLOTS) peak = max(peak, scores[h][s]);
        let rescale = weightOf(peaks[h], peak);
        let mine = (h * SLOTS + slot) * (8 * EIGHTS + 1);
        peaks[h] = peak;
        if (busy) FOR(d, 8) scratch[mine + d * EIGHTS + part] = sums[h][d] * rescale;
        if (busy && part == 0) scratch[mine + 8 * EIGHTS] = totals[h] * rescale;
    }
    GroupMemoryBarrierWithGroupSync();
    let firstOut = (wide(row, a.heads) + kvHead * sharing + firstHead) * a.splits + split;
    let heads = min(HEADS, sharing - firstHead);
    [loop] for (uint each = t; each < heads * (DIM + 1); each += THREADS) {
        let h = each / (DIM + 1);
        let d = each % (DIM + 1);
        let at = d < DIM ? d % 8 * EIGHTS + d / 8 : 8 * EIGHTS;
        float sum = 0;
        FOR(s, SLOTS) sum += scratch[(h * SLOTS + s) * (8 * EIGHTS + 1) + at];
        floats(a.out).write((firstOut + h * a.splits) * (DIM + 2) + d, sum);
    }
    FOR(h, HEADS) if (t == h && h < heads) floats(a.out).write((firstOut + h * a.splits) * (DIM + 2) + DIM + 1, peaks[h]);
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    // The split is the slowest index, as a short sequence has work only for the first splits.
    let teams = tiles(a.heads / a.kvHeads, HEADS);
    let workgroup = id.x + a.firstWorkgroup;
    let row = workgroup / teams / a.kvHeads % a.rows;
    let visible = visibleTo(row % a.tokens, lengthOf(row / a.tokens));
    for (uint nth = workgroup / teams / a.kvHeads / a.rows; nth < SPLITS; nth += a.spread) {
        let first = (uint(visible.begin) / BLOCK + nth) * BLOCK;
        if (first >= visible.end) return;
        GroupMemoryBarrierWithGroupSync();
        attend(row, workgroup / teams % a.kvHeads, workgroup % teams * HEADS, visible, first, t);
    }
}

// Linear for decoding, in float32. A thread takes eight values of each row in a step.
//
// The norm's factor is the same for a whole row, so it is applied to the finished sums.
#include "stream.slang"

static const uint STEP = 8 * CHAINS;
static const uint OWN = (ROWS + TEAMS - 1) / TEAMS;  // the rows of x that a thread loads

// With several teams and several rows of x, the teams share the loads through shared memory.
static const bool SHARED = ROWS > 1 && TEAMS > 1;
groupshared float4 inputs[SHARED ? ROWS : 1][2][SHARED ? CHAINS : 1];
groupshared float squareChains[NORMED ? ROWS : 1][CHAINS];

// With WHOLE, no step reaches past the depth.
bool inside(uint k) { return WHOLE || k < a.depth; }

Eight input(uint row, uint k, inout float squares) {
    let at = ALIGNED && !WHOLE ? min(k, a.depth - 8) : k;
    var values = Rows(a.x.address, DType(X_TYPE), a.x.stride).row(inputOf(row)).read8(at, a.depth, ALIGNED);
    if (NORMED) {
        let gains = floats(a.norm).read8(at, a.depth, ALIGNED);
        squares = inside(k) ? chain(values, values, squares) : squares;
        FOR(i, 8) values[i] *= gains[i];
    }
    return values;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let task = Task(id.x + a.firstWorkgroup, t);
    let packed = weightsOf(task.firstRow);
    let part = task.lane % EIGHTS;
    Address rows[EACH];
    FOR(c, EACH) rows[c] = packed.row(task.firstColumn + task.team * EACH + c);

    Raw ahead[HELD][EACH];
    FOR(u, AHEAD) FOR(c, EACH) {
        let group = min((u * STEP + 8 * task.lane) / GROUP, packed.groups - 1);
        ahead[u][c] = FORMAT.fetch(rows[c], packed.groups, group, part);
    }

    float sums[ROWS][EACH] = {}, squares[OWN] = {};
    for (uint first = 0; first < a.depth; first += HELD * STEP) FOR(u, HELD) {
        let k = first + u * STEP + 8 * task.lane;
        let wanted = WHOLE && AHEAD == 0 ? k / GROUP : min((k + AHEAD * STEP) / GROUP, packed.groups - 1);
        Raw raw[EACH];
        FOR(c, EACH) raw[c] = AHEAD > 0 ? ahead[u][c] : FORMAT.fetch(rows[c], packed.groups, wanted, part);
        Eight own[OWN];
        FOR(i, OWN) own[i] = input(task.firstRow + (task.team + i * TEAMS) % ROWS, k, squares[i]);
        if (AHEAD > 0 && k + AHEAD * STEP < a.depth) {
            FOR(c, EACH) ahead[u][c] = FORMAT.fetch(rows[c], packed.groups, wanted, part);
        }
        if (SHARED) {
            GroupMemoryBarrierWithGroupSync();
            FOR(i, OWN) FOR(h, 2) if (task.team < ROWS) {
                let x = own[i];
                inputs[task.team + i * TEAMS][h][task.lane] = FOUR_OF(x, h);
            }
            GroupMemoryBarrierWithGroupSync();
        }
        // A branch here would let the compiler delay the loads above.
        FOR(r, ROWS) {
            let x = SHARED ? eight(inputs[r][0][task.lane], inputs[r][1][task.lane]) : own[r % OWN];
            FOR(c, EACH) {
                let more = FORMAT.dot(raw[c], part, x, sums[r][c]);
                sums[r][c] = inside(k) ? more : sums[r][c];
            }
        }
    }

    if (NORMED && task.team < ROWS) FOR(i, OWN) squareChains[task.team + i * TEAMS][task.lane] = squares[i];
    addChains(sums, task, t);
    for (uint at = t; at < ROWS * RESULTS; at += THREADS) {
        float4 four = 0;
        if (NORMED) FOR(i, CHAINS) four[i % 4] += squareChains[at / RESULTS][i];
        finishOne(task, at, NORMED ? rsqrt((four.x + four.y + four.z + four.w) / a.depth + a.eps) : 1);
    }
}
